"""Writes attention as one call."""

import math

import torch

from harness.engine.graph.codegen.program import Program
from harness.engine.graph.codegen.text import Located, listed, literal
from harness.engine.graph.layouts import Layout, Probe, regrouped
from harness.engine.graph.obstacles import Unserved
from harness.engine.graph.operators import aten
from harness.engine.graph.patterns.attention import backends
from harness.engine.graph.patterns.attention.axes import (
    digits_for,
    longest_in,
    moving,
    size_of,
    window_of,
)
from harness.engine.graph.patterns.attention.backends import Operands, Results
from harness.engine.graph.patterns.attention.batches import (
    LN_2,
    AttentionKernel,
    Batch,
    begins_alike,
    is_in_base_two,
    planned,
    scale_and_cap,
)
from harness.engine.graph.patterns.attention.features import with_bias
from harness.engine.graph.patterns.attention.formula_text import Formulas, apart
from harness.engine.graph.patterns.attention.formulas import (
    Formula,
    Variable,
    all_of,
    call,
    is_constant,
    layouts_in,
    parts_of,
)
from harness.engine.graph.patterns.attention.reading import WIDTH, Attention
from harness.engine.graph.patterns.attention.softmax import (
    require_plain_weights,
    row_factor,
)
from harness.engine.graph.patterns.attention.visibility import Band
from harness.engine.graph.patterns.attention.weights import KEYS
from harness.engine.graph.products import running_dtype
from harness.engine.graph.tracing import At, Source, offsets_of

# Far enough down to swallow any score, and not so far that a kernel's own scaling overflows.
_LOWEST_FILL = -1e30


def write_attention(program: Program, attention: Attention, backend: str | AttentionKernel) -> None:
    require_plain_weights(attention, takes_zeroed_rows=True)
    _Writer(program, attention, backend).write()


class _Writer:
    def __init__(
        self, program: Program, attention: Attention, backend: str | AttentionKernel
    ) -> None:
        assert attention.values
        assert attention.result
        self._attention, self._scores = attention, attention.scores
        self._backend = backend if isinstance(backend, str) else ""
        self._kernel = None if isinstance(backend, str) else backend
        self._block = block = program.block(attention.products[0])
        band = attention.visibility.band
        masks = self._scores.masks
        if self._backend == "flex" and not attention.used_statistics:  # it can skip whole rows
            masks = [*masks, *(each for each in attention.live_rows if not is_constant(each))]
        self._mask = all_of(masks) if masks else None
        self._band = band if self._mask and is_constant(self._mask) else None
        self._dtype = running_dtype(attention.products[0].precision)
        self._queries, self._keys = (
            [block.locate(each.probe, each.at, scaled=True) for each in operands]
            for operands in (attention.queries, attention.keys)
        )
        self._values = block.locate(attention.values.probe, attention.values.at)
        self._result = offsets_of(attention.result.probe, attention.result.at)
        self._factor, probe = row_factor(attention), Probe(*attention.sizes)
        self._statistics = [
            (each, offsets_of(probe, At(each.view, each.layout.at(probe.coordinates))))
            for each in attention.used_statistics
        ]
        self._arrange()

    def _arrange(self) -> None:
        """Sorts the digits of the batch and the rows into batch, heads and queries."""
        scores, query = self._scores, self._queries[0].layout
        shared = [each.layout for each in (*self._keys, self._values)]
        formulas = [self._mask, scores.changed, self._factor, *scores.biases]
        formulas += self._attention.zeroed_rows
        formulas += [each.formula for each, _ in self._statistics]
        layouts = [layout for each in formulas if each is not None for layout in layouts_in(each)]
        layouts += [*shared, self._result, *(each.layout for each in self._queries)]
        digits = digits_for(self._attention.sizes, layouts + [e for _, e in self._statistics])
        with_keys = moving(digits, shared)
        rows = [each for each in digits if each.axis == 1]
        positions = moving(rows, layouts_in(self._mask)) if self._mask else []
        # For a library, the few rows of decoding are heads that share their keys.
        is_decoding = self._kernel and size_of(rows) <= backends.MOST_DECODE_ROWS
        if not positions and not self._band and not is_decoding:
            positions = sorted(rows, key=lambda each: each.size)[-1:]
            biased = moving(rows, [layout for e in scores.biases for layout in layouts_in(e)])
            positions = max(positions, longest_in(biased, query), key=size_of)
        group = [each for each in digits if each not in with_keys + positions]
        self._count, self._length = size_of(positions), self._attention.sizes[KEYS]
        self._rows = self._count * size_of(group)
        self._trim()
        heads = with_keys[-1:]
        if (
            heads
            and group
            and heads[0].stride_in(query) != group[0].size * group[0].stride_in(query)
        ):
            heads = []  # the two could be joined only by copying the queries
        is_outermost = heads and heads[0].stride_in(shared[0]) > shared[0].along(KEYS, 1)
        if self._kernel and is_outermost and not (positions and group):
            heads = []  # libraries pack tokens, which takes no copy if heads count as sequences
        batch = [each for each in with_keys if each not in heads]
        if backends.folds_groups(self._backend):
            if self._is_causal:
                heads, group = heads + group, []
            else:
                positions, group = group + positions, []
        self._axes, self._key_axes = [batch, heads + group, positions], [batch, heads]

    def _trim(self) -> None:
        """Leaves out the keys that a band hides from every query."""
        self._first, self._is_causal, band = 0, False, self._band
        if band is None or self._scores.biases or self._scores.changed is not None:
            return
        first, end = max(0, band.low), min(self._length, self._count + band.high)
        band = Band(band.low - first, band.high - first)
        left_open = band.low <= 1 - self._count
        if left_open and band.high >= end - first - 1:
            self._mask = self._band = None
        elif left_open and band.high == 0 and self._backend != "matmul":
            self._is_causal, self._band = True, band
        else:
            return
        self._first, self._length = first, end - first

    def write(self) -> None:
        if self._kernel:
            out, own_lse = self._planned(self._kernel)
            lse = f"({own_lse} * {LN_2!r})" if self._kernel.is_base_two else own_lse
        elif self._backend == "flex":
            out, lse = self._flex()
        elif self._scores.changed is not None:
            raise Unserved("only flex_attention changes scores")
        elif self._backend == "flash":
            out, lse = self._flash()
        elif self._backend == "features":
            out, lse = self._with_features()
        else:
            out, lse = self._masked()
        block, view = self._block, self._attention.result.at.view  # type: ignore[union-attr]
        if self._factor is not None:
            block.is_plain = False
            factor = Formulas(block, self._axes, lse=f"{lse}[..., None]").text(self._factor)
            out = block.let("out", f"({out} * {factor}).to({self._dtype})")
        if live_rows := self._attention.live_rows:
            # A factor would not do, since a row that sees no key may be NaN.
            block.is_plain, is_live = False, Formulas(block, self._axes).text(all_of(live_rows))
            out = block.let("out", f"torch.where({is_live}, {out}, 0)")
        block.gives(view, out, self._dtype, regrouped(self._result, self._axes, WIDTH))
        for statistic, offsets in self._statistics:
            own, name = block.program.block(self._attention.products[0]), lse
            own.needs.append(block)
            is_base_two = self._kernel and self._kernel.is_base_two
            if is_base_two and is_in_base_two(self._attention, statistic.formula):
                name = own_lse
            elif statistic.formula is not Variable.LSE:
                own.is_plain = False
                text = Formulas(own, self._axes, lse=f"{lse}[..., None]").text(statistic.formula)
                name = own.let("statistic", f"{text}[..., 0]")
            dtype = torch.promote_types(self._dtype, torch.float32)
            own.gives(statistic.view, name, dtype, regrouped(offsets, self._axes, WIDTH))

    def _operands(self, heads_first: bool = True) -> Operands:
        block, order = self._block, (0, 1, 2, 3) if heads_first else (0, 2, 1, 3)
        trim = ""
        if self._length < self._attention.sizes[KEYS]:
            trim = f".narrow({order.index(2)}, {self._first}, {self._length})"

        def key(stem: str, found: Located) -> str:
            layout = regrouped(found.layout, self._key_axes, KEYS).only(*order)
            return block.let(stem, found.along(layout).tensor(self._dtype) + trim)

        terms = zip(self._attention.queries, self._queries, self._keys, strict=True)
        scales = [term.factor * q.factor * k.factor for term, q, k in terms]
        queries = []
        for found, scale in zip(self._queries, scales, strict=True):
            layout = regrouped(found.layout, self._axes, WIDTH).only(*order)
            text = found.along(layout).tensor(self._dtype)
            ratio = scale / abs(scales[0])
            queries.append(block.let("q", text if ratio == 1 else f"{text} * {ratio!r}"))
        widths = sum(e.layout.sizes[WIDTH] for e in self._keys), self._values.layout.sizes[WIDTH]
        wants_lse = bool(self._statistics) or Variable.LSE in parts_of(self._factor)
        located = self._keys
        if not self._kernel and (whole := _side_by_side(located)):
            block.is_plain, located = False, [whole]
            queries = [block.let("q", f"torch.cat([{listed(queries)}], -1)")]
        keys, values = [key("k", each) for each in located], key("v", self._values)
        zeroes = bool(self._attention.zeroed)
        return Operands(
            queries, keys, values, widths, self._dtype, abs(scales[0]), wants_lse, zeroes
        )

    def _masked(self) -> Results:
        if self._backend == "matmul" and self._rows > backends.MOST_DECODE_ROWS:
            raise Unserved("two plain products pay only for decoding")
        mask = None if self._is_causal else self._dense_mask()
        return backends.masked(self._block, self._backend, self._operands(), mask, self._is_causal)

    def _with_features(self) -> Results:
        biases, block = self._scores.biases, self._block
        if not biases or self._mask or not all(isinstance(each, Source) for each in biases):
            raise Unserved("it takes tables of biases, and no mask")
        given = self._operands()
        for bias in biases:
            assert isinstance(bias, Source)
            given = with_bias(block, given, bias, self._axes)
        backend = "cudnn" if block.program.device.type == "cuda" else "sdpa"
        return backends.masked(block, backend, given)

    def _dense_mask(self) -> str | None:
        # A number that is added to every score changes no weight.
        biases = [each for each in self._scores.biases if not isinstance(each, int | float)]
        masks = [
            each
            for each in (self._scores.masks if self._mask else ())
            if not any(part is bias for part in getattr(each, "args", ()) for bias in biases)
        ]
        if not masks and not biases:
            return None
        total: Formula = biases[0] if biases else 0.0
        for bias in biases[1:]:
            total = call(aten.add, total, bias)
        if masks:
            # With a finite fill, a row that sees no key has an answer.
            lowest = max(_LOWEST_FILL, torch.finfo(self._dtype).min)
            fill = self._scores.fill
            total = call(
                aten.where, all_of(masks), total, fill if math.isinf(fill) else max(fill, lowest)
            )
        block = self._block.for_mask(is_constant(total))
        block.is_plain &= not masks and len(biases) == 1
        text = Formulas(block, self._axes).text(total)
        return block.let("mask", f"{text}.to({self._dtype}).expand(-1, -1, -1, {self._length})")

    def _flash(self) -> Results:
        if self._scores.biases or (self._mask and not self._band):
            raise Unserved("FlashAttention takes no bias, and no mask but a band")
        window = window_of(self._band, self._count, self._length)
        lengths = f"None, None, {self._count}, {self._length}"
        out, lse = backends.flash(self._block, self._operands(heads_first=False), window, lengths)
        return self._block.let("out", f"{out}.transpose(1, 2)"), lse

    def _planned(self, kernel: AttentionKernel) -> Results:
        if self._scores.biases or (self._mask and not self._band):
            raise Unserved("it takes no bias, and no mask but a band")
        given, (scale, cap) = self._operands(heads_first=False), scale_and_cap(self._attention)
        count, heads, keys = size_of(self._axes[0]), size_of(self._axes[1]), self._keys[0]
        batch = Batch(
            query_starts=torch.arange(count + 1, dtype=torch.int32) * self._count,
            lengths=torch.full((count,), self._length, dtype=torch.int32),
            pages=torch.arange(count, dtype=torch.int32),
            page=self._length,
            heads=heads,
            key_heads=size_of(self._key_axes[1]),
            widths=given.widths,
            dtype=given.dtype,
            scale=given.scale * scale,
            cap=cap,
            window=window_of(self._band, self._count, self._length),
            is_latent=keys.text == self._values.text
            and begins_alike(keys.layout, self._values.layout),
            wants_lse=given.wants_lse,
        )
        out, lse = planned(self._block, kernel, batch, given, (count, self._count, heads))
        return self._block.let("out", f"{out}.transpose(1, 2)"), f"{lse}.transpose(1, 2)"

    def _flex(self) -> Results:
        scores, block = self._scores, self._block
        has_mask = self._mask is not None and not self._is_causal
        is_only_way = scores.changed is not None
        if not is_only_way and not (
            block.program.device.type == "cuda" and (has_mask or scores.biases)
        ):
            raise Unserved("scaled_dot_product_attention does all that flex_attention would")
        total: Formula = Variable.SCORE if scores.changed is None else scores.changed
        for bias in scores.biases:
            total = call(aten.add, total, bias)
        score_mod = block_mask = None
        if total is not Variable.SCORE:
            text = Formulas(block, self._axes, by_element=True, score="score").text(total)
            score_mod = block.let("score_mod", f"lambda score, b, h, i, j: {text}")
        if self._mask is not None:
            own = block.for_mask(is_constant(self._mask))
            formulas = Formulas(own, self._axes, by_element=True)
            visible = own.let("visible", f"lambda b, h, i, j: {formulas.text(self._mask)}")
            sizes = [
                size_of(axis) if index in formulas.varying else None
                for index, axis in zip("bh", self._axes, strict=False)
            ]
            arguments = literal([*sizes, self._count, self._length])[1:-1]
            text = f"flex.create_block_mask({visible}, {arguments}, device)"
            if own is block:
                # Within one graph, Inductor gives a block mask strides that the kernel misreads.
                text = apart(block, text)
            block_mask = own.let("block_mask", text)
        # Its kernel for a few queries takes all that share their keys as one tile, however many.
        is_crowded = self._count < backends.MOST_DECODE_ROWS < self._rows
        return backends.flex(block, self._operands(), score_mod, block_mask, is_crowded)


def _side_by_side(keys: list[Located]) -> Located | None:
    """Returns the two parts of latent attention's keys as one, if they lie so in their tensor."""
    if len(keys) != 2 or keys[0].text != keys[1].text:
        return None
    first, second = (each.layout for each in keys)
    is_alike = first.axes[:WIDTH] == second.axes[:WIDTH]
    widths = first.sizes[WIDTH], second.sizes[WIDTH]
    are_rows = (first.axes[WIDTH], second.axes[WIDTH]) == tuple(((n, 1),) for n in widths)
    if not (is_alike and are_rows and second.offset == first.offset + widths[0]):
        return None
    return keys[0].along(Layout(first.offset, (*first.axes[:WIDTH], ((sum(widths), 1),))))
