"""What became of each kernel in one model: where it matched, how often it ran, and why not."""

import warnings
from collections import Counter
from dataclasses import dataclass, field

from harness.core.regions import KernelUse


@dataclass
class Tally:
    region: str
    kernel: str
    places: Counter[str] = field(default_factory=Counter)  # FILE:LINE, in the graph with the most
    calls: int = 0
    backward_calls: int = 0  # of its own backward pass
    left_alone: dict[str, None] = field(default_factory=dict)  # why, each once and in order
    faults: list[str] = field(default_factory=list)
    nearest: tuple[int, str] = (0, "")  # steps that agreed, and what then differed

    def give_way(self, why: str) -> None:
        """Notes that the kernel is wrong or fails somewhere, and warns the first time."""
        if not self.faults:
            message = f"{self.kernel} gives way to the model's own code in {self.region}: {why}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.faults.append(why)

    def use(self) -> KernelUse:
        reasons = list(self.left_alone)
        if not (self.places or reasons or self.faults):
            reasons = [self.nearest[1] or "no compiled graph has its operators"]
        return KernelUse(
            self.region,
            self.kernel,
            dict(self.places),
            self.calls,
            self.backward_calls,
            tuple(reasons),
            tuple(dict.fromkeys(self.faults)),
        )
