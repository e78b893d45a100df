"""Kernel libraries as incumbents. Each module is one library's adapter, and defines `LIBRARY`.

An adapter imports its library only within its kernels, so what it would serve is known without it.
"""

import importlib
import importlib.util
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.engine.graph.patterns.attention.batches import AttentionKernel

HALVES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Kernel:
    """`call` and `fits` take the operands that graph/rewriting/operations.py lists."""

    call: Callable[..., Any]
    fits: Callable[..., bool] = lambda *operands: True
    dtypes: tuple[torch.dtype, ...] = (*HALVES, torch.float32)  # of the first operand
    has_gradient: bool = True


@dataclass(frozen=True)
class Library:
    package: str  # its makers' own
    module: str
    capabilities: range  # the major versions of the NVIDIA cards that it runs on
    kernels: dict[str, Kernel] = field(default_factory=dict)  # by the kind of operation
    attention: AttentionKernel | None = None
    untimed: str = ""  # what its attention does once, ahead of the calls

    @property
    def is_installed(self) -> bool:
        try:
            return importlib.util.find_spec(self.module) is not None
        except ModuleNotFoundError:  # the package that would hold it
            return False

    def runs_on(self, device: torch.device) -> bool:
        is_nvidia = device.type == "cuda" and not torch.version.hip
        return is_nvidia and torch.cuda.get_device_capability(device)[0] in self.capabilities


def library_names() -> list[str]:
    return [each.name for each in pkgutil.iter_modules(__path__)]


def library_named(name: str) -> Library:
    found: Library = importlib.import_module(f"{__name__}.{name}").LIBRARY
    return found
