"""Lets one worker load many tasks, by undoing what is harmless and noticing what is not."""

import os
import sys
from pathlib import Path
from types import ModuleType

import torch

from harness.engine.tf32 import convolution_uses_tf32, matmul_uses_tf32

_PATCHABLE = (torch, torch.Tensor, torch.nn.functional, torch.cuda)


class Footprint:
    """Remembers the state of the process. Make it before the first task is loaded."""

    def __init__(self) -> None:
        self._path, self._modules = list(sys.path), set(sys.modules)
        self._settings = _settings()

    def erase(self) -> bool:
        """Forgets the last task's modules and its changes to the import path.

        Returns False if it changed something else that the next task could feel.
        """
        added = tuple(f"{entry}{os.sep}" for entry in sys.path if entry not in self._path)
        # Two tasks may each have their own `helpers`.
        own = [name for name in set(sys.modules) - self._modules if _place(name).startswith(added)]
        for name in own:
            del sys.modules[name]
        sys.path[:], self._modules = self._path, set(sys.modules)
        return self._settings == _settings()


def _place(module: str) -> str:
    """Returns the module's file or, for a package without one, its folder."""
    attributes = getattr(sys.modules[module], "__dict__", {})
    return str(attributes.get("__file__") or next(iter(attributes.get("__path__", ())), ""))


def _settings() -> object:
    switches = matmul_uses_tf32(), convolution_uses_tf32(), torch.is_grad_enabled()
    defaults = torch.get_default_dtype(), torch.get_default_device()
    # Torch adds its submodules to itself as they are first used.
    attributes = [
        id(v) for each in _PATCHABLE for v in vars(each).values() if type(v) is not ModuleType
    ]
    return switches, defaults, attributes, Path.cwd(), dict(os.environ), list(sys.meta_path)
