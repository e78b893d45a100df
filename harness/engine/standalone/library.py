"""Gives an extracted task the library call that its run named in `task.library`."""

from typing import Any

import torch

from harness.engine.standalone.given import _LIBRARY, _TAKES_A_MODEL


def library(*inputs: Any) -> Any:
    named = eval(_LIBRARY, {"F": torch.nn.functional} | globals())
    return named(*(inputs[1:] if _TAKES_A_MODEL else inputs))
