"""A suggestion for a task that is too small."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Growth:
    dim: str
    size: int
    floor_us: float
    tensor_bytes: int  # of the inputs and outputs at that size. 0 if not known
