"""Attention that is worked out tile by tile with a running maximum, as one call."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch

from harness.engine.graph.codegen.program import Block, Program
from harness.engine.graph.codegen.text import Located
from harness.engine.graph.layouts import Digit, Layout, regrouped
from harness.engine.graph.obstacles import Mismatch, Unserved
from harness.engine.graph.patterns.attention import backends
from harness.engine.graph.patterns.attention.axes import digits_for, moving, window_of
from harness.engine.graph.patterns.attention.backends import Operands, Results
from harness.engine.graph.patterns.attention.formulas import all_of, is_constant
from harness.engine.graph.patterns.attention.merging import merging_of
from harness.engine.graph.patterns.attention.reading import WIDTH, Attention, Operand
from harness.engine.graph.patterns.attention.visibility import Band, Rows, band_of
from harness.engine.graph.patterns.attention.weights import KEYS
from harness.engine.graph.products import running_dtype
from harness.engine.graph.tracing import source_of

QUERIES = 1  # the axis of a Probe


class Tiles:
    """The tiles by their row and column. Raises Mismatch unless they are those of one attention."""

    def __init__(self, turns: list[Attention]) -> None:
        self._graph = turns[0].graph
        if any(e.obstacle or e.zeroed or e.zeroed_rows or len(e.queries) != 1 for e in turns):
            raise Mismatch
        rows = self._ranks([each.queries[0] for each in turns])
        columns = self._ranks([each.keys[0] for each in turns])
        self._tiles = dict(zip(zip(rows, columns, strict=True), turns, strict=True))
        if len(self._tiles) < len(turns) or len(set(rows)) == len(turns):
            raise Mismatch
        by_row = defaultdict(list)
        for (row, _), each in sorted(self._tiles.items()):
            by_row[row].append(each)
        self.merging = merging_of(self._graph, list(by_row.values()))

    def _ranks(self, operands: list[Operand]) -> list[int]:
        """Numbers them in the order in which they lie in their tensor."""
        sources = [source_of(self._graph, e.probe, e.at, scaled=True) for e in operands]
        offsets = [each.layout.offset for each in sources if each]
        if len(offsets) < len(sources):
            raise Mismatch
        ranks = {offset: rank for rank, offset in enumerate(sorted(set(offsets)))}
        return [ranks[each] for each in offsets]

    def write(self, program: Program, backend: str) -> None:
        self._require_plain()
        first, (out, lse) = next(iter(self._tiles.values())), self.merging.results
        block, dtype = program.block(first.products[0]), running_dtype(first.products[0].precision)
        tiles = self._tiles.items()
        q = _whole(block, [(row, e.queries[0]) for (row, _), e in tiles], QUERIES)
        k = _whole(block, [(column, e.keys[0]) for (_, column), e in tiles], KEYS)
        v = _whole(block, [(column, e.values) for (_, column), e in tiles if e.values], KEYS, False)
        results = [_end_to_end(each.offsets, QUERIES) for each in filter(None, (out, lse))]
        layouts = [q.layout, k.layout, v.layout, *results]
        digits = digits_for((first.sizes[0], 1), [each.joined([0], []) for each in layouts])
        with_keys = moving(digits, [k.layout, v.layout])
        axes = [with_keys[:-1], with_keys[-1:] + [e for e in digits if e not in with_keys]]
        key_axes = axes if backends.folds_groups(backend) else [axes[0], with_keys[-1:]]

        def operand(stem: str, whole: Located, own: list[list[Digit]], axis: int) -> str:
            layout = regrouped(whole.layout.only(0, axis, WIDTH), own, 1)
            order = (0, 2, 1, 3) if backend == "flash" else (0, 1, 2, 3)
            return block.let(stem, whole.along(layout.only(*order)).tensor(dtype))

        given = Operands(
            [operand("q", q, axes, QUERIES)],
            [operand("k", k, key_axes, KEYS)],
            operand("v", v, key_axes, KEYS),
            (k.layout.sizes[WIDTH], v.layout.sizes[WIDTH]),
            dtype,
            q.factor * k.factor * first.queries[0].factor,
            wants_lse=lse is not None,
        )
        counts = q.layout.sizes[QUERIES], k.layout.sizes[KEYS]
        names = _called(block, backend, given, self._band(*counts), *counts)
        wide = torch.promote_types(dtype, torch.float32)
        forms = (out, dtype, (QUERIES, WIDTH)), (lse, wide, (QUERIES,))
        for name, offsets, (merged, own, kept) in zip(names, results, forms, strict=False):
            assert merged
            block.gives(merged.view, name, own, regrouped(offsets.only(0, *kept), axes, 1))

    def _require_plain(self) -> None:
        graph, every = self._graph, self._tiles.values()
        if any(each.scores.biases or each.scores.changed is not None for each in every):
            raise Mismatch("its tiles have a bias or a cap")
        if not all(view.constant for view in graph.host_reads):
            raise Mismatch("its tiles may depend on values that were read in Python")
        own = set(self.merging.steps)
        given = {each.view.state for each in self.merging.results if each}
        outside = (view for step in graph.live_steps() if step not in own for view in step.reads)
        if any(e.source in own and e.state not in given for e in (*outside, *graph.outputs)):
            raise Mismatch("more of its tiles is used than the result and its log-sum-exp")

    def _band(self, queries: int, keys: int) -> Band | None:
        """Puts the tiles' masks together. A tile that was left out hides all of its keys."""
        sizes = [
            {place[axis]: e.sizes[axis + 1] for place, e in sorted(self._tiles.items())}
            for axis in (0, 1)
        ]
        tops, lefts = ([0, *itertools.accumulate(e[at] for at in sorted(e))] for e in sizes)
        seen = torch.zeros(queries, keys, dtype=torch.bool, device="cpu")
        for (row, column), each in self._tiles.items():
            seen[tops[row] : tops[row + 1], lefts[column] : lefts[column + 1]] = _visible(each)
        if seen.all():
            return None
        if band := band_of(seen, torch.arange(queries, device="cpu")):
            return band
        raise Mismatch("the masks of its tiles are neither causal nor a window")


def _visible(tile: Attention) -> torch.Tensor | bool:
    if not tile.scores.masks:
        return True
    mask = all_of(tile.scores.masks)
    rows = Rows(tile.graph, tile.sizes, mask)
    if not is_constant(mask) or rows.count != rows.positions:
        raise Mismatch("the masks of its tiles depend on more than positions")
    return rows.of(mask, torch.arange(rows.count)).cpu()


def _whole(
    block: Block, numbered: list[tuple[int, Operand]], axis: int, scaled: bool = True
) -> Located:
    """Returns the tensor that the tiles' operands are the slices of."""
    slices: dict[int, Located] = {}
    for number, each in numbered:
        located = block.locate(each.probe, each.at, scaled)
        # Along the other tiles' axis, only the size differs.
        axes = [
            () if at in {QUERIES, KEYS} - {axis} else runs
            for at, runs in enumerate(located.layout.axes)
        ]
        located = located.along(Layout(located.layout.offset, tuple(axes)))
        first = next(iter(slices.values()), located)
        if located != slices.setdefault(number, located) or located.along(first.layout) != first:
            raise Mismatch("its tiles are not slices of the same tensors")
    return first.along(_end_to_end([slices[each].layout for each in sorted(slices)], axis))


def _end_to_end(layouts: Sequence[Layout], axis: int) -> Layout:
    """Returns one layout for slices that follow each other along an axis."""
    first, count = layouts[0], 0
    stride = int(first.along(axis, 1))
    others = [at for at in range(len(first.axes)) if at not in (QUERIES, KEYS)]
    for each in layouts:
        size = each.sizes[axis]
        is_next = each.offset == first.offset + count * stride
        is_run = size == 1 or each.axes[axis] == ((size, stride),)
        if not (is_next and is_run and each.only(*others).axes == first.only(*others).axes):
            raise Mismatch("its tiles do not lie side by side")
        count += size
    axes = [((count, stride),) if at == axis else runs for at, runs in enumerate(first.axes)]
    return Layout(first.offset, tuple(axes))


def _called(
    block: Block, backend: str, given: Operands, band: Band | None, queries: int, keys: int
) -> Results:
    if backend == "flash":
        window = window_of(band, queries, keys)
        out, lse = backends.flash(block, given, window, f"None, None, {queries}, {keys}")
        return block.let("out", f"{out}.transpose(1, 2)"), lse
    if backend in ("flex", "matmul", "features"):
        raise Unserved("scaled_dot_product_attention does all that it would")
    is_causal, mask = band is not None and band.high == 0 and band.low <= 1 - queries, None
    if band and not is_causal:
        setup = block.setup()
        text = f"torch.ones({queries}, {keys}, dtype={given.dtype}, device=device)"
        mask = setup.let("mask", f"{text}.triu({band.low}).tril({band.high}).log()[None, None]")
    return backends.masked(block, backend, given, mask, is_causal)
