"""The ways in which a pattern can be rewritten, where only timing tells which is best."""

from dataclasses import dataclass

import torch

from harness.engine.graph.patterns import Pattern
from harness.engine.graph.patterns.attention import Attention
from harness.engine.graph.patterns.expressions import Mismatch
from harness.engine.graph.patterns.loops import Sequences
from harness.engine.graph.patterns.products import Convolution, Product, is_wide

# For each field of a Choice, on a GPU and on a CPU. The likeliest to win comes first.
_OPTIONS = {
    "attention": (("cudnn", "flash", "flex", "efficient", "matmul"), ("sdpa", "flex")),
    "scaling": (("scaled_mm", "fast_accum", "tensorwise"), ("tensorwise",)),
    "convolution": (("search", "channels_last"), ("channels_last",)),
}


class Unserved(Mismatch):
    """This option does not exist for this pattern, though another may."""


@dataclass(frozen=True)
class Choice:
    attention: str | None  # None leaves it as it is written, apart from its products
    scaling: str  # of an fp8 product
    convolution: str
    careful: bool = False  # results stay in fp32, and nothing is assumed about routing


def options_of(field: str, device: torch.device) -> tuple[str, ...]:
    on_gpu, on_cpu = _OPTIONS[field]
    return on_gpu if device.type == "cuda" else on_cpu


def first_choice(device: torch.device) -> Choice:
    return Choice(*(options_of(field, device)[0] for field in _OPTIONS))  # type: ignore[arg-type]


def field_for(pattern: Pattern) -> str | None:
    if isinstance(pattern, Attention | Sequences):
        return "attention"
    if isinstance(pattern, Product) and pattern.kind == "fp8 product":
        return "scaling" if is_wide(pattern.factors.step) else None
    return "convolution" if isinstance(pattern, Convolution) else None
