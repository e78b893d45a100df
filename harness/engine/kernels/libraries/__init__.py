"""Kernel libraries as incumbents. Each module is one library's adapter, and defines `LIBRARY`.

An adapter imports its library only within its kernels, so what it would serve is known without it.
"""

import importlib
import importlib.util
import pkgutil
from collections.abc import Collection
from dataclasses import dataclass, field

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
    # By the family of pattern: a call that the harness cannot make, and the cards that it is for.
    unused: dict[str, tuple[str, range]] = field(default_factory=dict)

    @property
    def is_installed(self) -> bool:
        try:
            return importlib.util.find_spec(self.module) is not None
        except ModuleNotFoundError:  # the package that would hold it
            return False

    def load(self) -> None:
        importlib.import_module(self.submodule or self.module)

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cuda" and card_major() in self.capabilities

    def unused_for(self, families: Collection[str]) -> list[str]:
        """Returns its calls for these patterns on this card that no adapter makes."""
        fitting = (each for family, each in self.unused.items() if family in families)
        return [call for call, cards in fitting if card_major() in cards]


def card_major() -> int:
    """Returns the major version of the NVIDIA card in use, or 0 if there is none."""
    is_nvidia = torch.cuda.is_available() and not torch.version.hip
    return torch.cuda.get_device_capability()[0] if is_nvidia else 0


def library_names() -> list[str]:
    return [each.name for each in pkgutil.iter_modules(__path__)]


def library_named(name: str) -> Library:
    library: Library = importlib.import_module(f"{__name__}.{name}").LIBRARY
    return library
