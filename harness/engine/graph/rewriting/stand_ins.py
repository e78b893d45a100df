"""Plain library calls of the same sizes as a graph's patterns. They hint at its best time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.patterns import Pattern
from harness.engine.graph.patterns.attention.axes import running_dtype
from harness.engine.graph.patterns.attention.reading import Attention
from harness.engine.graph.patterns.experts.reading import Experts, Sequences
from harness.engine.graph.products import Factors, Product, factors_of
from harness.engine.graph.tracing import source_of
from harness.engine.internals import int_mm, scaled_mm
from harness.engine.tensors import torch_dtype

_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_ALIGNMENT = 16

Call = Callable[[], Any]


def stand_in(patterns: list[Pattern], device: torch.device) -> Call:
    """One after another, on random values. Raises Mismatch if a pattern has none."""
    maker = _Maker(device)
    calls = [call for pattern in patterns for call in maker.calls_for(pattern)]
    return lambda: [call() for call in calls]


class _Maker:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: dict[object, torch.Tensor] = {}

    def calls_for(self, pattern: Pattern) -> list[Call]:
        if isinstance(pattern, Attention | Sequences):
            return [self._attention(pattern.parts if isinstance(pattern, Sequences) else [pattern])]
        if isinstance(pattern, Product):
            return [self._product(pattern.factors, pattern.factors.batch, pattern.factors.m)]
        if not isinstance(pattern, Experts):
            raise Mismatch(f"a {pattern.kind} has no stand-in")
        turns = [[f for f in map(factors_of, steps) if f] for steps in pattern.own if steps]
        return [
            self._product(alike[0], len(alike), math.ceil(sum(f.m for f in alike) / len(alike)))
            for alike in zip(*turns, strict=True)
        ]

    def _random(self, role: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        key = role, dtype, shape
        if key not in self._tensors:
            self._tensors[key] = torch.randn(shape, dtype=torch.bfloat16, device=self._device).to(
                dtype
            )
        return self._tensors[key]

    def _product(self, factors: Factors, batch: int, rows: int) -> Call:
        precision, (k, n) = factors.step.precision, (factors.k, factors.n)
        if precision not in ("fp8", "int8"):
            dtype = running_dtype(precision)
            a, b = self._random("a", dtype, batch, rows, k), self._random("b", dtype, batch, n, k)
            return functools.partial(torch.bmm, a, b.mT)
        dtype = torch_dtype(precision)
        m, k, n = (_ALIGNMENT * max(2, math.ceil(e / _ALIGNMENT)) for e in (rows, k, n * batch))
        a, b = self._random("a", dtype, m, k), self._random("b", dtype, n, k).mT
        if precision == "int8":
            return functools.partial(int_mm, a, b)
        one = torch.ones((), device=self._device)
        return functools.partial(scaled_mm, a, b, one, one, out_dtype=torch.bfloat16)

    def _attention(self, parts: list[Attention]) -> Call:
        """Without a mask, over as many keys as a query sees on average."""
        first, known = parts[0], [each for each in parts if each.values]
        if not first.values:
            raise Mismatch(first.obstacle)
        found = source_of(first.graph, first.values.probe, first.values.at)
        runs = found.layout.axes[0] if found else ((first.sizes[0], 1),)
        heads = math.prod(size for size, stride in runs if stride)
        rows = sum(math.prod(each.sizes[:2]) for each in known)
        pairs = sum(math.prod(each.sizes) * each.visibility.share for each in known)
        queries, keys = math.ceil(rows / len(known) / heads), math.ceil(pairs / rows)
        dtype, width = running_dtype(first.products[0].precision), sum(e.width for e in first.keys)
        q = self._random("q", dtype, len(parts), heads, queries, width)
        k = self._random("k", dtype, len(parts), heads, keys, width)
        v = self._random("v", dtype, len(parts), heads, keys, first.values.width)

        def call() -> torch.Tensor:
            with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
                return F.scaled_dot_product_attention(q, k, v)

        return call
