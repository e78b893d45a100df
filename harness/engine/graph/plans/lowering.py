"""Writes an ordered network as torch's calls."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from harness.engine.graph.codegen.program import Block
from harness.engine.graph.codegen.text import Code, Located, called, in_row_major, listed, permuted
from harness.engine.graph.layouts import Layout
from harness.engine.graph.plans.forms import Window
from harness.engine.graph.plans.networks import (
    Affine,
    Applied,
    Atom,
    Index,
    Leaf,
    Network,
    Pick,
    Relation,
    size_of,
    weighted,
)
from harness.engine.graph.plans.ordering import Making, Node, Order, Part
from harness.engine.graph.tracing import by_stride

# Up to this many rows for each place, adding them up there loses nothing in 16 bits.
_FEW_COLLISIONS = 2
_LEAST_COLUMNS = 64  # for each matrix of a batch to be worth a product
_WHOLE = -5  # the first part of the name of an index that runs over all of a dimension

Shared = dict[str, tuple[str, Block]]  # the variable and the block of each text that was written


@dataclass(frozen=True)
class Named:
    """Source for a tensor with a dimension for each index, in about the order of its memory."""

    text: str
    indices: tuple[Index, ...]
    dtype: torch.dtype

    def to(self, dtype: torch.dtype) -> "Named":
        return (
            self if dtype == self.dtype else Named(f"{self.text}.to({dtype})", self.indices, dtype)
        )

    def only(self, indices: Iterable[Index]) -> list[Index]:
        """Returns those of these that it has, in its own order."""
        wanted = set(indices)
        return [each for each in self.indices if each in wanted]

    def aligned(self, order: Sequence[Index]) -> str:
        """Returns source with a dimension for each of these, of size 1 for any that it lacks."""
        text = permuted(self.text, [self.indices.index(e) for e in order if e in self.indices])
        if len(self.indices) == len(order):
            return text
        return f"{text}[{listed([':' if each in self.indices else None for each in order])}]"

    def expanded(self, order: Sequence[Index]) -> "Named":
        text = self.aligned(order)
        text += f".expand({_sizes(order)})" if len(self.indices) < len(order) else ""
        return Named(text, tuple(order), self.dtype)

    def grouped(self, *groups: Sequence[Index]) -> str:
        """Returns source with one dimension for each group of indices."""
        text = self.expanded([each for group in groups for each in group]).text
        is_flat = all(len(group) == 1 for group in groups)
        return text if is_flat else f"{text}.reshape({listed(list(map(size_of, groups)))})"


@dataclass(frozen=True)
class _Product:
    sides: tuple[str, ...]  # source for the left and the right matrices
    small: int  # which of them is the smaller
    indices: tuple[Index, ...]
    dtype: torch.dtype

    @property
    def but_for_small(self) -> object:
        return self.small, self.sides[1 - self.small], self.indices


class Lowering:
    """Writes into one block. What an earlier block of the plan has worked out is used again."""

    def __init__(
        self, block: Block, shared: Shared, strides: Mapping[Atom, int], in_fp32: bool
    ) -> None:
        """`strides` are those that the result is to have."""
        self._block, self._shared, self._in_fp32 = block, shared, in_fp32
        self._strides = dict(strides)

    def let(self, stem: str, text: str) -> str:
        if text not in self._shared:
            self._shared[text] = self._block.let(stem, text), self._block
        name, block = self._shared[text]
        if block is not self._block:
            self._block.needs.append(block)
        return name

    def _named(self, stem: str, text: str, indices: Sequence[Index], dtype: torch.dtype) -> Named:
        return Named(self.let(stem, text), tuple(indices), dtype)

    def network(self, order: Order) -> Named:
        """Returns the sum of the terms. It lacks the indices that it does not depend on."""
        dtype, total = self._working_dtype(order.network), None
        results = self._results([each for each in order.parts if not each.form.slots], dtype)
        scattered: dict[object, Named] = {}
        for part in (each for each in order.parts if each.form.slots):
            key = frozenset(index for index, _ in part.form.slots), _rest_of(part)
            scattered[key] = self._scatter(part, dtype, scattered.get(key))
        for each in sorted([*results, *scattered.values()], key=lambda e: -size_of(e.indices)):
            total = each.to(dtype) if total is None else self._pointwise("+", total, each.to(dtype))
        return total or self._number(0, dtype)

    def _results(self, parts: list[Part], dtype: torch.dtype) -> list[Named]:
        """Writes products last, in the layout of the other terms, and with common factors out."""
        products = [each for each in parts if _is_one_product(each)]
        results, before = [self._part(e, dtype) for e in parts if e not in products], self._strides
        if results:
            largest = max(results, key=lambda each: size_of(each.indices))
            self._strides = before | dict(Affine.of(*largest.indices).steps)
        alike: dict[object, list[tuple[float, _Product]]] = defaultdict(list)
        for part in products:
            [node], [term] = part.nodes, part.form.terms
            assert node
            a, b = (self._node(each, dtype, ()) for each in node.operands)
            product = self._product(a, b, node.indices)
            alike[product.but_for_small].append((term.coefficient, product))
        self._strides = before
        return [*results, *map(self._factored, alike.values())]

    def _factored(self, terms: list[tuple[float, _Product]]) -> Named:
        """Returns a sum of products with the same large operand, as one product."""
        coefficient, first = terms[0]
        if len(terms) == 1:
            return self._scaled(self._multiplied_out(first), coefficient)
        smalls = (f"{product.sides[first.small]} * {by!r}" for by, product in terms)
        sides = list(first.sides)
        sides[first.small] = self.let("factor", " + ".join(smalls))
        return self._multiplied_out(dataclasses.replace(first, sides=tuple(sides)))

    def _scaled(self, tensor: Named, by: float) -> Named:
        if by == 1:
            return tensor
        return self._named("scaled", f"{tensor.text} * {by!r}", tensor.indices, tensor.dtype)

    def _working_dtype(self, network: Network) -> torch.dtype:
        terms = network.terms
        is_read = len(terms) == 1 and len(terms[0].factors) == 1 and not terms[0].summed
        if is_read and terms[0].coefficient == 1:
            return network.dtype
        if not network.dtype.is_floating_point:
            return torch.float32  # it is made of masks
        is_wide = network.cancels or self._in_fp32 or network.dtype.itemsize == 1
        return torch.promote_types(network.dtype, torch.float32) if is_wide else network.dtype

    def _number(self, value: float, dtype: torch.dtype) -> Named:
        return Named(f"torch.full((), {value!r}, dtype={dtype}, device=device)", (), dtype)

    def _part(self, part: Part, dtype: torch.dtype) -> Named:
        terms = []
        if part.form.digits and (stride := self._strides.get(part.form.digits[0])):
            _, chunk, within = part.form.digits
            self._strides |= {chunk: stride * within.size, within: stride}
        for term, node in zip(part.form.terms, part.nodes, strict=True):
            result = self._node(node, dtype, part.form.windows) if node else self._number(1, dtype)
            terms.append(self._scaled(result, term.coefficient))
        total = functools.reduce(functools.partial(self._pointwise, "+"), terms)
        if not part.form.digits:
            return total
        whole, *digits = part.form.digits
        order = [*total.indices, *(each for each in digits if each not in total.indices)]
        groups = [digits if e == digits[0] else [e] for e in order if e != digits[1]]
        indices = [whole if group is digits else group[0] for group in groups]
        return self._named("joined", total.grouped(*groups), indices, dtype)

    def _scatter(self, part: Part, dtype: torch.dtype, onto: Named | None) -> Named:
        """Adds each row of a term's result to the place that it picks."""
        values, places = self._part(part, dtype), [index for index, _ in part.form.slots]
        rows = sorted(_slot_of(part.form.slots).indices)
        rest = [each for each in (onto or values).indices if each not in (*rows, *places)]
        if onto is None:
            is_crowded = size_of(rows) > _FEW_COLLISIONS * size_of(places)
            sums = torch.promote_types(dtype, torch.float32) if is_crowded else dtype
            zeros = f"torch.zeros({_sizes([*places, *rest])}, dtype={sums}, device=device)"
            onto = Named(zeros, (*places, *rest), sums)
        places = list(onto.indices[: len(places)])
        slot = self._integer(_slot_of(sorted(part.form.slots, key=lambda e: places.index(e[0]))))
        added = values.to(onto.dtype).grouped(rows, rest)
        # Inductor fuses this into one kernel, and would leave index_add of 16 bits to torch.
        text = f"{onto.grouped(places, rest)}.index_put([{slot.grouped(rows)}], {added}, True)"
        return self._named(
            "sums", f"{text}.reshape({_sizes(onto.indices)})", onto.indices, onto.dtype
        )

    def _node(self, node: Node, dtype: torch.dtype, windows: tuple[Window, ...]) -> Named:
        if node.making is Making.GATHER:
            return self._gather(node.operands[0], dtype, windows).to(dtype)
        if node.factor is not None:
            return self._factor(node).to(dtype)
        if node.making is Making.MULTIPLY:
            return self._multiply(*node.operands, dtype=dtype, windows=windows)
        first, *others = (self._node(each, dtype, windows) for each in node.operands)
        if node.making is Making.SUM:
            dims = [at for at, each in enumerate(first.indices) if each not in node.indices]
            return self._named(
                "total", f"{first.text}.sum({dims})", first.only(node.indices), dtype
            )
        if node.making is Making.MATMUL:
            return self._multiplied_out(self._product(first, others[0], node.indices))
        if node.making is Making.GROUPED:
            return self._grouped(first, others[0], *node.operands[1].picks[0]).to(dtype)
        return self._convolve(first, others[0], node.indices, windows)

    def _multiply(self, *nodes: Node, dtype: torch.dtype, windows: tuple[Window, ...]) -> Named:
        """Has a product give its result in the layout of the tensor that it is multiplied by."""
        one, other = sorted(nodes, key=lambda each: each.making is Making.MATMUL)
        first, before = self._node(one, dtype, windows), self._strides
        if one.indices == other.indices:
            self._strides = dict(Affine.of(*first.indices).steps)
        second, self._strides = self._node(other, dtype, windows), before
        return self._pointwise("*", first, second)

    def _factor(self, node: Node) -> Named:
        factor = node.factor
        if isinstance(factor, Leaf):
            return self._leaf(factor)
        if isinstance(factor, Relation):
            value = self._integer(factor.affine)
            text = f"{value.text} {'==' if factor.is_equation else '>='} 0"
            return self._named("mask", text, value.indices, torch.bool)
        assert isinstance(factor, Applied)
        operands = [self.network(each).to(each.network.dtype) for each in node.inner]
        if not factor.operator:
            return operands[0].to(factor.dtype)
        if factor.along:
            return self._on_rows(factor, operands)
        order, pending = _order_of(operands), iter(operands)
        args = [
            Code(next(pending).aligned(order)) if isinstance(e, Network) else e for e in factor.args
        ]
        text = called(factor.operator, args, dict(factor.options))
        return self._named("y", f"{text}.to({factor.dtype})", order, factor.dtype)

    def _on_rows(self, factor: Applied, operands: list[Named]) -> Named:
        rows = [each for each in operands[0].indices if each not in factor.along]
        texts = [operands[0].grouped(rows, factor.along)]
        pending = iter([*texts, *(each.grouped(factor.along) for each in operands[1:])])
        args = [Code(next(pending)) if isinstance(e, Network) else e for e in factor.args]
        indices = [*rows, *factor.along]
        text = f"{called(factor.operator, args, {})}.reshape({_sizes(indices)})"
        return self._named("y", text, indices, factor.dtype)

    def _leaf(self, leaf: Leaf) -> Named:
        """Returns a leaf without picks as a view, with its indices in the order of its memory."""
        text, order = self._block.tensor(leaf.view), by_stride(leaf.value)
        if leaf.padding:
            text = self.let(
                "padded", f"F.pad({text}, {[n for e in leaf.padding[::-1] for n in e]})"
            )
        shape, coordinates = [leaf.shape[e] for e in order], [leaf.coordinates[e] for e in order]
        return _viewed(permuted(text, order), shape, coordinates, leaf.value.dtype)

    def _integer(self, affine: Affine) -> Named:
        """Returns the values of a coordinate."""
        terms = []
        for atom, by in affine.steps.items():
            if isinstance(atom, Index):
                counted = self.let("counted", f"torch.arange({atom.size}, device=device)")
                own = Named(counted, (atom,), torch.int64)
            else:
                own = self._pick(atom)
            terms.append(own if by == 1 else Named(f"({own.text} * {by})", own.indices, own.dtype))
        if not terms:
            return self._number(affine.offset, torch.int64)
        total = functools.reduce(functools.partial(self._pointwise, "+"), terms)
        text = f"({total.text} + {affine.offset})" if affine.offset else total.text
        return Named(text, total.indices, total.dtype)

    def _pick(self, pick: Pick) -> Named:
        source = pick.source
        pairs = [(Index((_WHOLE, -1, at), each.size), each) for at, each in enumerate(source.picks)]
        table = self._leaf(source.renamed({each: Affine.of(index) for index, each in pairs}))
        values = (self._picked_from(table, pairs) if pairs else table).to(torch.int64)
        if not pick.kept_in_range:
            return values
        kept = f" % {pick.size}" if pick.kept_in_range == "wrap" else f".clamp(0, {pick.size - 1})"
        return self._named("picks", values.text + kept, values.indices, torch.int64)

    def _gather(self, table: Node, dtype: torch.dtype, windows: tuple[Window, ...]) -> Named:
        leaf = table.factor
        if not isinstance(leaf, Leaf):
            return self._picked_from(self._node(table, dtype, windows), table.picks)
        # Whole rows are gathered and then sliced, so that one gather serves all their slices.
        picked = table.rows | {index for index, _ in table.picks}
        wholes = {
            Index((_WHOLE, dim), size): coordinate
            for dim, (size, coordinate) in enumerate(zip(leaf.shape, leaf.coordinates, strict=True))
            if not coordinate.indices & picked
            and size > 1
            and 4 * size_of(coordinate.indices) >= size
        }
        names = {index.name[1]: Affine.of(index) for index in wholes}
        coordinates = tuple(names.get(dim, each) for dim, each in enumerate(leaf.coordinates))
        whole = self._leaf(Leaf(leaf.value, leaf.source, coordinates, leaf.padding))
        rows = self._picked_from(whole, table.picks)
        within = [wholes.get(each, Affine.of(each)) for each in rows.indices]
        return _viewed(rows.text, [each.size for each in rows.indices], within, rows.dtype)

    def _picked_from(self, table: Named, picks: Sequence[tuple[Index, Pick]]) -> Named:
        values = {index: self._pick(pick) for index, pick in picks}
        rows = _order_of(list(values.values()))
        values |= {each: self._integer(Affine.of(each)) for each in table.only(rows)}
        picked, rest = table.only(values), [each for each in table.indices if each not in values]
        indices = listed([values[each].aligned(rows) for each in picked])
        text = f"{table.aligned([*picked, *rest])}[{indices}]"
        return self._named("rows", text, [*rows, *rest], table.dtype)

    def _pointwise(self, operator: str, a: Named, b: Named) -> Named:
        order = _order_of([a, b])
        return self._named("y", f"{a.aligned(order)} {operator} {b.aligned(order)}", order, a.dtype)

    def _multiplied_out(self, product: _Product) -> Named:
        text = f"({' @ '.join(product.sides)}).reshape({_sizes(product.indices)})"
        return self._named("y", text, product.indices, product.dtype)

    def _product(self, a: Named, b: Named, result: frozenset[Index]) -> _Product:
        def innermost(side: Named, other: Named) -> float:
            own = set(side.indices) - set(other.indices)
            return min(self._strides.get(each, math.inf) for each in own)

        # The columns are those that the result has innermost.
        if innermost(a, b) < innermost(b, a):
            a, b = b, a
        large, small = sorted((a, b), key=lambda each: -size_of(each.indices))
        shared = large.only(small.indices)
        summed = [each for each in shared if each not in result]
        batch = [each for each in shared if each in result]
        # What lies outside the sum's indices is a batch too, if that spares the large one a copy.
        first, last = (large.indices.index(summed[at]) for at in (0, -1))
        outer, inner = large.indices[:first], set(large.indices[last + 1 :]) - set(batch)
        if inner and set(outer) - set(batch) and size_of(inner) >= _LEAST_COLUMNS:
            batch = [*outer, *(each for each in batch if each not in outer)]
        rows, columns = ([e for e in x.indices if e not in (*batch, *summed)] for x in (a, b))
        groups, indices = [batch] * bool(batch), [*batch, *rows, *columns]

        def matrices(side: Named, *axes: list[Index]) -> str:
            text = side.grouped(*groups, *axes)
            is_strided = side.indices[-1] in batch  # torch would copy it, and far more slowly
            return in_row_major(text, [*map(size_of, (batch, *axes))]) if is_strided else text

        sides = matrices(a, rows, summed), matrices(b, summed, columns)
        return _Product(sides, int(small is b), tuple(indices), a.dtype)

    def _grouped(self, x: Named, weights: Named, expert: Index, pick: Pick) -> Named:
        """Sorts the rows by the weights that they pick, multiplies them, and puts them back."""
        chosen, summed = self._pick(pick), weights.only(x.indices)
        columns = [each for each in weights.indices if each not in (expert, *summed)]
        rows, own = (
            list(chosen.indices),
            [e for e in x.indices if e not in (*summed, *chosen.indices)],
        )
        count, each_has = size_of(rows), size_of(own)
        pairs = self.let("pairs", f"{chosen.grouped(rows)}.int().sort()")
        order, every = f"{pairs}[1]", self._integer(Affine.of(expert)).text
        ends = self.let("ends", f"({pairs}[0] <= {every}[:, None]).sum(1).int()")
        ends += f" * {each_has}" if each_has > 1 else ""
        places = f"torch.arange({count}, device=device)"
        back = self.let("back", f"torch.empty_like({order}).scatter(0, {order}, {places})")
        # An operand that is the same for several rows is not repeated before it is gathered.
        has = [each for each in rows if each in x.indices]
        position = self._integer(Affine.of(*has)).grouped(rows)
        taken = order if has == rows else f"{position}[{order}]"
        a = self.let("in_order", f"{x.to(torch.bfloat16).grouped(has, own, summed)}[{taken}]")
        b, is_by_rows = weights.to(torch.bfloat16), weights.indices[-1] in summed
        groups = ([expert], columns, summed) if is_by_rows else ([expert], summed, columns)
        matrices = f"{b.grouped(*groups)}.contiguous(){'.mT' if is_by_rows else ''}"
        y = self.let("y", f"torch._grouped_mm({a}.flatten(0, 1), {matrices}, {ends})")
        indices = [*rows, *own, *columns]
        text = f"{y}.reshape({count}, -1)[{back}].reshape({_sizes(indices)})"
        return self._named("y", text, indices, torch.bfloat16)

    def _convolve(
        self, image: Named, weights: Named, result: frozenset[Index], windows: tuple[Window, ...]
    ) -> Named:
        windows = tuple(sorted(windows, key=lambda each: image.indices.index(each.source)))
        sources, taps = [[each.source] for each in windows], [[each.tap] for each in windows]
        shared = image.only(weights.indices)
        groups, summed = [e for e in shared if e in result], [e for e in shared if e not in result]
        batch, channels = ([e for e in x.only(result) if e not in shared] for x in (image, weights))
        x = image.grouped(batch, [*groups, *summed], *sources)
        options = {
            "stride": [each.stride for each in windows],
            "dilation": [each.dilation for each in windows],
            "groups": size_of(groups),
        }
        if windows[0].cropped is None:
            w = weights.grouped([*groups, *channels], summed, *taps)
            text = called(f"F.conv{len(windows)}d", [Code(x), Code(w)], options)
        else:
            w = weights.grouped([*groups, *summed], channels, *taps)
            text = called(f"F.conv_transpose{len(windows)}d", [Code(x), Code(w)], options)
            text = f"F.pad({text}, {[n for each in windows[::-1] for n in _margins(each)]})"
        indices = [*batch, *groups, *channels, *(each.place for each in windows)]
        return self._named("y", f"{text}.reshape({_sizes(indices)})", indices, image.dtype)


def _is_one_product(part: Part) -> bool:
    node = part.nodes[0] if len(part.nodes) == 1 else None
    is_plain = not (part.form.digits or part.form.windows)
    return is_plain and node is not None and node.making is Making.MATMUL


def _rest_of(part: Part) -> frozenset[Index]:
    """Returns the indices of a scattered term that are neither its rows nor its places."""
    return part.form.terms[0].indices - _slot_of(part.form.slots).indices


def _slot_of(slots: Sequence[tuple[Index, Affine]]) -> Affine:
    """Returns the position that the slots have together, among all the places."""
    weights = (size_of(index for index, _ in slots[at + 1 :]) for at in range(len(slots)))
    return weighted((slot for _, slot in slots), weights)


def _margins(window: Window) -> tuple[int, int]:
    """Returns the zeros to add on both sides of a transposed convolution. Under 0, it is cut."""
    reach = window.stride * (window.source.size - 1) + window.dilation * (window.tap.size - 1) + 1
    cropped = window.cropped or 0
    return -cropped, window.place.size + cropped - reach


def _sizes(indices: Iterable[Index]) -> list[int]:
    return [each.size for each in indices]


def _order_of(tensors: Sequence[Named]) -> list[Index]:
    """Returns all their indices, in the order of the largest as far as that has them."""
    largest_first = sorted(tensors, key=lambda each: -size_of(each.indices))
    order = list(largest_first[0].indices) if tensors else []
    for tensor in largest_first[1:]:
        for at, index in enumerate(tensor.indices):
            if index not in order:
                later = [order.index(each) for each in tensor.indices[at:] if each in order]
                order.insert(min(later, default=len(order)), index)
    return order


def _viewed(
    text: str, shape: Sequence[int], coordinates: Sequence[Affine], dtype: torch.dtype
) -> Named:
    """Returns the elements of a tensor at some coordinates, as a view with their indices."""
    position = weighted(coordinates, (math.prod(shape[dim + 1 :]) for dim in range(len(shape))))
    steps = sorted(position.steps.items(), key=lambda each: -each[1])
    indices = tuple(atom for atom, _ in steps if isinstance(atom, Index))
    layout = Layout(position.offset, tuple(((atom.size, by),) for atom, by in steps))
    if layout.nested_in(math.prod(shape)):
        return Named(Located(text, tuple(shape), dtype, layout).tensor(), indices, dtype)
    # Windows overlap, and a diagonal's stride divides no dimension.
    span = int(position.bounds[1]) - position.offset + 1
    text = f"{text}.reshape(-1)[{position.offset}:{position.offset + span}]"
    for atom, by in steps:
        span -= by * (atom.size - 1)
        text += f".unfold(-1, {span}, {by})"
    return Named(f"{text}[..., 0]", indices, dtype)
