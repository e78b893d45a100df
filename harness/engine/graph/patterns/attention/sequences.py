"""Writes a loop over ragged or paged sequences as one call."""

import dataclasses
import math

import torch

from harness.engine.graph.codegen.bounds import evenly
from harness.engine.graph.codegen.program import Program
from harness.engine.graph.codegen.text import literal
from harness.engine.graph.layouts import Layout, Probe, regrouped
from harness.engine.graph.obstacles import Mismatch, Unserved
from harness.engine.graph.patterns.attention import backends
from harness.engine.graph.patterns.attention.axes import digits_for, moving, size_of, window_of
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
from harness.engine.graph.patterns.attention.formula_text import Formulas
from harness.engine.graph.patterns.attention.formulas import Variable, all_of, is_constant
from harness.engine.graph.patterns.attention.paging import paging_of
from harness.engine.graph.patterns.attention.reading import WIDTH, Attention
from harness.engine.graph.patterns.attention.softmax import (
    require_plain_weights,
    row_factor,
)
from harness.engine.graph.patterns.attention.tokens import Destination, destination
from harness.engine.graph.patterns.attention.weights import KEYS, with_statistics
from harness.engine.graph.products import running_dtype
from harness.engine.graph.tracing import At

_FINITE_FILL = -3e4  # fp16 holds it
_SHORT_CHUNK, _LONG_CHUNK = 64, 256  # tokens


def write_sequences(
    program: Program, turns: list[Attention], backend: str | AttentionKernel
) -> None:
    for part in turns:
        if part.obstacle:
            raise Mismatch(part.obstacle)
    _Writer(program, turns, backend).write()


class _Writer:
    """Its tensors have the dimensions tokens, heads and width."""

    def __init__(
        self, program: Program, turns: list[Attention], backend: str | AttentionKernel
    ) -> None:
        self._paging = paging = paging_of(turns)
        self._model = model = paging.model
        assert model.values
        self._backend = backend if isinstance(backend, str) else ""
        self._kernel = None if isinstance(backend, str) else backend
        self._has_gaps = len(turns) < paging.sequences
        self._block = program.block(turns[0].products[0])
        self._block.is_plain = bool(self._kernel) and not self._has_gaps
        self._dtype = running_dtype(model.products[0].precision)
        require_plain_weights(model)
        band, scores = model.visibility.band, model.scores
        is_changed = scores.changed is not None and not self._kernel
        if scores.biases or is_changed or row_factor(model) is not None:
            raise Mismatch("no variable-length call takes a bias, a cap or a sink")
        if scores.masks and not (band and is_constant(all_of(scores.masks))):
            raise Mismatch("no variable-length call takes its mask")

        self._queries = [
            found.without(each.probe, [paging.query_dim])
            for found, each in zip(paging.queries, model.queries, strict=True)
        ]
        operands = zip(paging.keys, [*model.keys, model.values], paging.key_dims, strict=True)
        self._cached = [found.without(each.probe, dims) for found, each, dims in operands]
        self._tokens = paging.queries[0].view.shape[paging.query_dim]
        self._own_tokens = paging.queries[0].coordinates[paging.query_dim]
        self._find_destinations()

        shared = [source.layout for source, _ in self._cached]
        own = [source.layout for source, _ in self._queries]
        along = model.queries[0].probe.fit(self._own_tokens)
        if along is None:
            raise Mismatch("its queries are laid out irregularly")
        layouts = [*shared, *own, along, *(within for _, within, _ in self._places)]
        digits = digits_for(model.sizes, layouts)
        positions, self._key_heads = moving(digits, [along]), moving(digits, shared)
        self._heads = self._key_heads + [e for e in digits if e not in positions + self._key_heads]
        self._window = window_of(band, size_of(positions), model.sizes[KEYS])
        if paging.query_starts is None and self._window[1] is not None:
            raise Mismatch("no variable-length call takes its mask")

    def _find_destinations(self) -> None:
        model, graph = self._model, self._model.graph
        assert model.result
        self._places: list[tuple[Destination, Layout, Layout]] = []
        self._place(destination(graph, model.result.at, only_copies=True), model.result.probe)
        probe, self._statistic = Probe(*model.sizes), None
        for each in model.used_statistics:
            at = At(each.view, each.layout.at(probe.coordinates))
            if found := destination(graph, at, only_copies=False):
                self._statistic = with_statistics(graph, probe, found.written, model.statistics)
                self._place(found, probe)
                break

    def _place(self, found: Destination | None, probe: Probe) -> None:
        if found is None:
            raise Mismatch("its results are not put straight into one tensor")
        whole, count = found.whole, len(Probe(*self._model.sizes).whole())
        for dim, coordinates in enumerate(whole.coordinates):
            is_alike = torch.equal(coordinates[:count], self._own_tokens[:count])
            if is_alike and whole.view.shape[dim] == self._tokens:
                source, tokens = whole.without(probe, [dim])
                self._places.append((found, source.layout, tokens))
                return
        raise Mismatch("its results are not in the order of its queries")

    def write(self) -> None:
        paging, block = self._paging, self._block
        if self._backend in ("flex", "features"):
            raise Unserved("a variable-length call does all that flex_attention would")
        self._table = None
        if self._has_gaps or not self._kernel:
            self._lengths = block.let("lengths", f"{paging.lengths.text(block)}.int()")
        if self._kernel:
            self._give(*self._planned(self._kernel))
            return
        if paging.table:
            pages = self._cached[0][1].sizes[0]
            text = f"{paging.table.text(block)}.flatten().clamp(0, {pages - 1})"
            self._table = block.let("pages", text)
        if self._backend == "flash":
            results = self._variable_length()
        elif paging.query_starts is None:
            results = self._padded() if paging.stride else self._in_chunks()
        elif block.program.device.type == "cpu":
            results = self._block_diagonal()
        else:
            raise Unserved("only FlashAttention takes queries of different lengths")
        self._give(*results)

    def _operands(self, query_form: str = "", key_form: str = "", picks: str = "") -> Operands:
        """A form is source that follows each tensor. `picks` index the cache's pages and slots."""
        block, dtype = self._block, self._dtype
        terms = zip(self._model.queries, self._queries, self._cached, strict=False)
        scales = [term.factor * q.factor * k.factor for term, (q, _), (k, _) in terms]
        queries, cached = [], []
        for (source, tokens), scale in zip(self._queries, scales, strict=True):
            within = regrouped(source.layout, [self._heads], WIDTH)
            layout = Layout(within.offset, tokens.axes + within.axes)
            text = block.located(source).along(layout).tensor(dtype)
            ratio = scale / abs(scales[0])
            text = text if ratio == 1 else f"({text} * {ratio!r})"
            queries.append(block.let("q", text + query_form))
        named: dict[str, str] = {}
        for source, tokens in self._cached:
            within = regrouped(source.layout, [self._key_heads], WIDTH)
            text = (
                block.located(source)
                .along(Layout(within.offset, tokens.axes + within.axes))
                .tensor()
            )
            text += f"[{picks or self._table}]" if picks or self._table else ""
            if self._kernel:
                text += "[:, None]" if len(tokens.axes) == 1 else ""
            elif len(tokens.axes) > 1 and not picks:
                text += ".flatten(0, 1)"
            text += f".to({dtype}){key_form}"
            named[text] = named.get(text) or block.let("kv", text)
            cached.append(named[text])
        if self._cached[-1][0].factor != 1:
            raise Mismatch("its values are scaled")
        *widths, last = (source.layout.sizes[WIDTH] for source, _ in self._cached)
        wants_lse = self._statistic is not None
        return Operands(
            queries, cached[:-1], cached[-1], (sum(widths), last), dtype, abs(scales[0]), wants_lse
        )

    def _planned(self, kernel: AttentionKernel) -> Results:
        paging, given, (scale, cap) = self._paging, self._operands(), scale_and_cap(self._model)
        keys, values = self._cached[0][0], self._cached[-1][0]
        starts = paging.query_starts or evenly(paging.sequences, 1)
        batch = Batch(
            query_starts=starts.values.int(),
            lengths=paging.lengths.values.int(),
            pages=paging.used_pages().int(),
            page=paging.page,
            heads=size_of(self._heads),
            key_heads=size_of(self._key_heads),
            widths=given.widths,
            dtype=given.dtype,
            scale=given.scale * scale,
            cap=cap,
            window=self._window,
            is_latent=keys.view.value == values.view.value
            and begins_alike(keys.layout, values.layout),
            wants_lse=given.wants_lse,
        )
        out, lse = planned(self._block, kernel, batch, given, (self._tokens, batch.heads))
        if kernel.is_base_two and self._statistic is not None:
            if is_in_base_two(self._model, self._statistic):
                self._statistic = Variable.LSE  # it is wanted as it is
            else:
                lse = f"({lse} * {LN_2!r})"
        return out, lse

    def _starts(self) -> tuple[str, str]:
        """Of each sequence's queries, and of its keys."""
        paging, block = self._paging, self._block
        queries = (paging.query_starts or evenly(paging.sequences, 1)).text(block)
        keys = (paging.starts or evenly(paging.sequences, paging.stride)).text(block)
        keys = f"({keys} * {paging.page})" if paging.starts and paging.page > 1 else keys
        return block.let("q_starts", f"{queries}.int()"), block.let("k_starts", f"{keys}.int()")

    def _variable_length(self) -> Results:
        paging, given = self._paging, self._operands()
        # Any bound will do for the longest, and the true one would have to go to the host.
        most = self._tokens if paging.query_starts else 1, paging.stride or f"len({given.values})"
        lengths = ", ".join(map(str, [*self._starts(), *most]))
        out, lse = backends.flash(self._block, given, self._window, lengths, self._lengths)
        return out, f"{lse}.T"

    def _decoding(self, slots: str, lengths: str, picks: str = "", own: str = "") -> Results:
        """One query for each row of slots. Its heads that share keys stand for positions."""
        seen = f"({slots} < {lengths})"
        if self._window[0] is not None:
            seen += f" & ({slots} >= {lengths} - {self._window[0] + 1})"
        # With a finite fill, a row that sees nothing has a finite answer and no weight.
        mask = f"torch.where({seen}, 0.0, {_FINITE_FILL}).to({self._dtype})[:, None, None]"
        stride, count = self._paging.stride, self._paging.sequences
        given = self._operands(
            f"{own}.unflatten(1, ({size_of(self._key_heads)}, -1))",
            ("" if picks else f".unflatten(0, (-1, {stride}))[:{count}]") + ".transpose(1, 2)",
            picks,
        )
        given = dataclasses.replace(given, wants_lse=given.wants_lse or bool(picks))
        out, lse = backends.masked(self._block, self._backend, given, self._block.let("mask", mask))
        return f"{out}.flatten(1, 2)", f"{lse}.flatten(1, 2)"

    def _padded(self) -> Results:
        slots = self._block.let("slots", f"torch.arange({self._paging.stride}, device=device)")
        return self._decoding(slots, f"{self._lengths}[:, None]")

    def _in_chunks(self) -> Results:
        """Padding to the longest sequence would take its length to the host, and waste the rest."""
        paging, let, count = self._paging, self._block.let, self._paging.sequences
        pool = math.prod(self._cached[0][1].sizes)
        total = paging.table.values.numel() * paging.page if paging.table else pool
        size = _LONG_CHUNK if total >= 4 * _LONG_CHUNK * count else _SHORT_CHUNK
        chunks = let("chunks", f"({self._lengths} + {size - 1}) // {size}")
        ends = let("ends", f"{chunks}.cumsum(0)")
        every = let("chunk", f"torch.arange({total // size + count}, device=device)")
        own = let(
            "sequence", f"torch.searchsorted({ends}, {every}, right=True).clamp(max={count - 1})"
        )
        first = f"({every} - ({ends} - {chunks})[{own}])[:, None] * {size}"
        slots = let("slots", f"{first} + torch.arange({size}, device=device)")
        lengths = let("length", f"{self._lengths}[{own}, None]")
        tokens = f"torch.where({slots} < {lengths}, {self._starts()[1]}[{own}, None] + {slots}, 0)"
        tokens = let("tokens", tokens)
        picks = f"{tokens} // {paging.page}" if paging.page > 1 else tokens
        picks = f"{self._table}[{picks}]" if self._table else picks
        picks += f", {tokens} % {paging.page}" if paging.page > 1 else ""
        out, lse = self._decoding(slots, lengths, picks, f"[{own}]")

        is_own = f"({own} == torch.arange({count}, device=device)[:, None])[..., None]"
        whole = let("lse", f"torch.where({is_own}, {lse}, -torch.inf).logsumexp(1)")
        weighted = let("weighted", f"{out} * ({lse} - {whole}[{own}]).exp()[..., None]")
        zeros = f"{weighted}.new_zeros({count}, *{weighted}.shape[1:])"
        return f"{zeros}.index_add(0, {own}, {weighted}).to({self._dtype})", whole

    def _block_diagonal(self) -> Results:
        block, heads_first = self._block, ".transpose(0, 1)[None]"
        given, (q_starts, k_starts) = self._operands(heads_first, heads_first), self._starts()
        i = block.let("i_at", f"torch.arange({self._tokens}, device=device)")
        own = block.let("sequence", f"torch.searchsorted({q_starts}, {i}, right=True) - 1")
        length = block.let("length", f"{self._lengths}[{own}, None]")
        j = block.let(
            "j_at",
            f"torch.arange({given.values}.shape[2], device=device) - {k_starts}[{own}, None]",
        )
        ahead = block.let("ahead", f"{j} - {length} - ({i} - {q_starts}[{own} + 1])[:, None]")
        seen, (left, right) = f"({j} >= 0) & ({j} < {length})", self._window
        seen += "" if left is None else f" & ({ahead} >= {-left})"
        seen += "" if right is None else f" & ({ahead} <= {right})"
        mask = block.let("mask", f"torch.where({seen}, 0.0, -torch.inf).to({self._dtype})")
        out, lse = backends.masked(block, self._backend, given, mask)
        return f"{out}[0].transpose(0, 1)", f"{lse}[0].T"

    def _give(self, out: str, lse: str) -> None:
        block, results = self._block, [(out, self._dtype)]
        if self._statistic is not None:
            formulas = Formulas(block, [[], self._heads, []], lse=f"{lse}[..., None, None]")
            text = (
                lse
                if self._statistic is Variable.LSE
                else f"{formulas.text(self._statistic)}[..., 0, 0]"
            )
            results.append(
                (
                    f"{text}.to({self._places[1][0].whole.view.dtype})",
                    self._places[1][0].whole.view.dtype,
                )
            )
        for (text, dtype), (place, within, tokens) in zip(results, self._places, strict=True):
            offsets = regrouped(within, [self._heads], WIDTH)
            if self._has_gaps:
                lengths = self._lengths
                if starts := self._paging.query_starts:
                    counts = f"{starts.text(block)}.diff()"
                    lengths += f".repeat_interleave({counts}, output_size={self._tokens})"
                shape = literal([-1, *[1] * len(offsets.axes)])
                text = f"torch.where({lengths}.view({shape}) > 0, {text}, {literal(place.fill)})"
            layout = Layout(offsets.offset, tokens.axes + offsets.axes)
            block.gives(place.whole.view, block.let("packed", text), dtype, layout)
