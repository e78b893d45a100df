"""What a task must do, whoever implements it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Work:
    matrix_flops: dict[str, float] = field(default_factory=dict)  # by precision
    vector_flops: float = 0
    vector_precision: str = "fp32"
    bytes: float = 0
    link_bytes: float = 0
    estimated: bool = False
    floor_us: float | None = None  # given, in place of the roofline's
    serial_products: int = 0  # the longest chain of matrix products that wait for each other
    serial_steps: int = 0  # of such products, the most that have a non-linear step between them
    special_functions: float = 0  # exponentials, logarithms, roots and sines

    @property
    def flops(self) -> float:
        return sum(self.matrix_flops.values()) + self.vector_flops

    @property
    def intensity(self) -> float | None:
        return self.flops / self.bytes if self.bytes else None

    @property
    def precisions(self) -> tuple[str, ...]:
        """The peaks that the floor of this work depends on."""
        vector = [self.vector_precision] if self.vector_flops else []
        return tuple(dict.fromkeys([*self.matrix_flops, *vector]))


@dataclass(frozen=True)
class Waste:
    """Something in a reference that a better one would not do, and that nothing has removed."""

    text: str  # it names the line
    raises_floor: bool = False  # or else it only takes time
    bytes: float = 0  # of a tensor that is too large
