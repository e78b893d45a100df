"""Attention: dense, in tiles, or as a loop over sequences that are packed, padded or paged."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.engine.graph.codegen.program import Program
from harness.engine.graph.costs import Costs
from harness.engine.graph.obstacles import Mismatch, Unserved
from harness.engine.graph.patterns._protocol import Pattern, Random
from harness.engine.graph.patterns.attention.batches import AttentionKernel
from harness.engine.graph.patterns.attention.one_call import call_name
from harness.engine.graph.patterns.attention.reading import MOST_READ, Attention, find_attention
from harness.engine.graph.patterns.attention.sequences import write_sequences
from harness.engine.graph.patterns.attention.softmax import row_factor
from harness.engine.graph.patterns.attention.tiles import Tiles
from harness.engine.graph.patterns.attention.writing import write_attention
from harness.engine.graph.patterns.product import products_among
from harness.engine.graph.products import running_dtype
from harness.engine.graph.steps import Buffer, Graph, Step, View, in_order
from harness.engine.graph.tracing import copied_operand, scalar_factor, source_of

ORDER = 10
_ON_GPU = "cudnn", "flash", "flex", "efficient", "matmul", "features"
_ON_CPU = "sdpa", "flex", "features"
_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
# A loop that becomes no more calls than the first loses little to a single one. More than the
# second would take minutes to compile.
_FEW_CALLS, _MOST_CALLS = 4, 32


def find(graph: Graph, steps: list[Step]) -> Iterator[Pattern]:
    every = find_attention(graph, steps)
    tiled = list(_tiled_among(every))
    yield from tiled
    by_queries: dict[object, list[Attention]] = defaultdict(list)
    taken = {step for pattern in tiled for step in pattern.steps}
    for each in (each for each in every if each.products[-1] not in taken):
        if _is_best_already(each):
            yield _AsCalled([each])
            continue
        queries: object = each
        if each.queries:
            queries = _slice_of(each.queries[0].at.view) or each
        elif len(every) > MOST_READ:  # it was not read, and goes on the loop before it
            queries = next(reversed(by_queries), each)
        by_queries[queries].append(each)
    for turns in by_queries.values():
        yield _Ragged(turns) if len(turns) > 1 else _Dense(turns)


def _tiled_among(every: list[Attention]) -> Iterator[Pattern]:
    """Yields the attentions on slices of the same keys whose softmaxes are merged."""
    by_keys = defaultdict(list)
    for each in every:
        if each.keys and (keys := _slice_of(each.keys[0].at.view)):
            by_keys[keys].append(each)
    for turns in by_keys.values():
        with contextlib.suppress(Mismatch):
            if len(turns) > 1 and any(each.used_statistics for each in turns):
                yield _Tiled(turns)


def _is_best_already(attention: Attention) -> bool:
    """Returns whether it is a call of flex_attention, or a library call with dropout."""
    last = attention.products[-1]
    return last.name == "attention" and (last.func is None or bool(attention.obstacle))


def _slice_of(view: View | None) -> Buffer | None:
    """Returns the earliest tensor that a view was cut from, through copies and scalings."""
    whole = None
    while view:
        whole = view.buffer if view.bytes < view.buffer.bytes else whole
        if (step := view.source) is None:
            break
        scaled = scalar_factor(step)
        view = scaled[0] if scaled else copied_operand(step)
    return whole


class _AsCalled(Pattern):
    """Attention that is only counted, since torch has no better call for it."""

    def __init__(self, turns: list[Attention]) -> None:
        self.kind, self._turns = "attention", turns
        self.steps = in_order(step for each in turns for step in each.steps)

    @property
    def family(self) -> str:
        return "attention"

    def recount(self, costs: Costs) -> None:
        for each in self._turns:
            _leave_out_hidden(each, costs)


class _Dense(_AsCalled):
    is_slow = True

    @property
    def parts(self) -> list[Pattern]:
        return products_among(self.steps)

    def options(self, device: torch.device) -> tuple[str, ...]:
        return _ON_GPU if device.type == "cuda" else _ON_CPU

    def write(self, program: Program, option: str | AttentionKernel, in_fp32: bool) -> None:
        write_attention(program, self._turns[0], option)

    def write_kernel(self, program: Program, kernel: AttentionKernel) -> None:
        self.write(program, kernel, in_fp32=False)

    def write_one_call(self, program: Program) -> str:
        if self.is_loop:
            raise Mismatch("it is a loop")
        [attention] = self._turns
        write_attention(program, attention, "sdpa")
        if attention.used_statistics or attention.zeroed_rows or row_factor(attention) is not None:
            raise Mismatch("it needs more than the call's result")
        return call_name(attention)

    def stand_in(self, random: Random) -> list[Callable[[], Any]]:
        """Returns one call without a mask, over as many keys as a query sees on average."""
        first, known = self._turns[0], [each for each in self._turns if each.values]
        if not first.values:
            raise Mismatch(first.obstacle)
        source = source_of(first.graph, first.values.probe, first.values.at)
        runs = source.layout.axes[0] if source else ((first.sizes[0], 1),)
        heads, batch = math.prod(size for size, stride in runs if stride), len(self._turns)
        rows = sum(math.prod(each.sizes[:2]) for each in known)
        pairs = sum(math.prod(each.sizes) * each.visibility.share for each in known)
        queries, keys = math.ceil(rows / len(known) / heads), math.ceil(pairs / rows)
        dtype, width = running_dtype(first.products[0].precision), sum(e.width for e in first.keys)
        q = random("q", dtype, batch, heads, queries, width)
        k = random("k", dtype, batch, heads, keys, width)
        v = random("v", dtype, batch, heads, keys, first.values.width)

        def call() -> torch.Tensor:
            with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
                return F.scaled_dot_product_attention(q, k, v)

        return [call]


class _Ragged(_Dense):
    """Attention on one slice of the same queries after another."""

    is_loop = True

    def __init__(self, turns: list[Attention]) -> None:
        super().__init__(turns)
        self.kind, self.parts_suffice = "ragged attention", len(turns) <= _FEW_CALLS

    @property
    def parts(self) -> list[Pattern]:
        if len(self._turns) > _MOST_CALLS:
            return products_among(self.steps)
        return [_Dense([each]) for each in self._turns]

    def write(self, program: Program, option: str | AttentionKernel, in_fp32: bool) -> None:
        write_sequences(program, self._turns, option)


class _Tiled(_Ragged):
    """Attention on one tile of the keys after another, with a running maximum and sum."""

    def __init__(self, turns: list[Attention]) -> None:
        super().__init__(turns)
        self._tiles, self.kind, self.parts_suffice = Tiles(turns), "tiled attention", False
        self.steps = in_order([*self.steps, *self._tiles.merging.steps])

    def write(self, program: Program, option: str | AttentionKernel, in_fp32: bool) -> None:
        if not isinstance(option, str):
            raise Unserved("it is worked out in tiles")
        self._tiles.write(program, option)


def _leave_out_hidden(attention: Attention, costs: Costs) -> None:
    """Counts neither the scores that a mask hides, nor the keys that no query needs."""
    first = costs[attention.products[0]]
    if attention.values is None:
        first.doubt = f"every score of an attention is counted, since {attention.obstacle}"
        return
    seen = attention.needed
    first.doubt, first.needs_data = seen.doubt, seen.needs_data
    own = set(attention.steps)
    later = (
        attention.graph.steps[attention.products[-1].index :]
        if attention.graph.has_backward
        else []
    )
    for step in (*attention.products, *(each for each in later if each.forward in own)):
        costs[step].matrix_flops *= seen.share
        costs[step].vector_flops *= seen.share
    for operand in (*attention.keys, attention.values):
        costs.read_partly(operand.at.view, seen.key_share)
    if attention.softmax_steps:
        # A kernel folds the scale and the mask into the softmax, which takes 5 for each score.
        for step in (*attention.scores.steps, *attention.softmax_steps):
            costs[step].vector_flops = 0
        first.vector_flops = 5 * math.prod(attention.sizes) * seen.share
