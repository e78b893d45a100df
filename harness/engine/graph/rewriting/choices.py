"""The ways in which a pattern can be rewritten, where only timing tells which is best."""

from dataclasses import dataclass

import torch

from harness.engine.graph.patterns import Pattern
from harness.engine.graph.patterns.attention.reading import Attention
from harness.engine.graph.patterns.experts.reading import Sequences
from harness.engine.graph.products import EIGHT_BIT, Product, is_wide

# For each family of patterns, on a GPU and on a CPU. The likeliest to win comes first.
_OPTIONS = {
    "attention": (("cudnn", "flash", "flex", "efficient", "matmul"), ("sdpa", "flex")),
    "quantised": (("scaled_mm", "fast_accum", "tensorwise", "int_mm"), ("tensorwise", "int_mm")),
    "experts": (("grouped_mm",), ("grouped_mm",)),
    "convolution": (("search", "channels_last", "patches"), ("channels_last", "patches")),
}


@dataclass(frozen=True)
class Choice:
    # For each family. One that has none is left as it is written, apart from widened products.
    options: dict[str, str]
    careful: bool = False  # results stay in fp32, and nothing is assumed about routing

    def taking(self, family: str, option: str) -> "Choice":
        return Choice(self.options | {family: option}, self.careful)


def options_of(family: str, device: torch.device) -> tuple[str, ...]:
    on_gpu, on_cpu = _OPTIONS[family]
    return on_gpu if device.type == "cuda" else on_cpu


def first_choice(device: torch.device) -> Choice:
    return Choice({family: options_of(family, device)[0] for family in _OPTIONS})


def family_of(pattern: Pattern) -> str | None:
    """None for a product that has only one way to be written."""
    if isinstance(pattern, Product):
        step = pattern.factors.step
        return "quantised" if is_wide(step) and step.precision in EIGHT_BIT else None
    return "attention" if isinstance(pattern, Attention | Sequences) else pattern.kind


def families_in(patterns: list[Pattern]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(family_of, patterns))))
