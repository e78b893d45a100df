"""Kernel libraries as incumbents. Each module is one library's adapter, and defines `LIBRARY`.

An adapter imports its library only within its kernels, so what it would serve is known without it.
"""

import importlib
import importlib.util
import pkgutil
from dataclasses import dataclass

import torch

from harness.engine.graph.patterns._operation import OperationKernel
from harness.engine.graph.patterns.attention.batches import AttentionKernel


@dataclass(frozen=True)
class Library:
    package: str  # its makers' own
    module: str
    capabilities: range  # the major versions of the NVIDIA cards that it runs on
    kernels: dict[str, OperationKernel | AttentionKernel]  # by the family of pattern, or guess
    untimed: str = ""  # what its attention does once, ahead of the calls
    submodule: str = ""  # that holds its kernels, if `module` does not import them

    @property
    def is_installed(self) -> bool:
        try:
            return importlib.util.find_spec(self.module) is not None
        except ModuleNotFoundError:  # the package that would hold it
            return False

    def load(self) -> None:
        importlib.import_module(self.submodule or self.module)

    def runs_on(self, device: torch.device) -> bool:
        is_nvidia = device.type == "cuda" and not torch.version.hip
        return is_nvidia and torch.cuda.get_device_capability(device)[0] in self.capabilities


def library_names() -> list[str]:
    return [each.name for each in pkgutil.iter_modules(__path__)]


def library_named(name: str) -> Library:
    library: Library = importlib.import_module(f"{__name__}.{name}").LIBRARY
    return library
