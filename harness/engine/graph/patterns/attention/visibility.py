"""Which scores attention's masks leave visible, found by working the masks out."""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.graph.evaluating import Unknown
from harness.engine.graph.layouts import Digit, digits_of, unravel
from harness.engine.graph.operators import aten
from harness.engine.graph.patterns.attention.formulas import (
    Evaluator,
    Formula,
    all_of,
    call,
    layouts_in,
    tensors_of,
)
from harness.engine.graph.patterns.attention.scores import HIDDEN, Scores
from harness.engine.graph.steps import Graph
from harness.engine.graph.tracing import Source

# A first look takes this many elements. If they form a band, the whole mask is taken to be one.
_FIRST_LOOK, _LEAST_ROWS = 2**20, 64
_MOST_ELEMENTS, _AT_ONCE = 2**28, 2**22

Sizes = tuple[int, int, int]


@dataclass(frozen=True)
class Band:
    """A key is visible if its position less the query's lies from `low` to `high`."""

    low: int
    high: int


@dataclass(frozen=True)
class Visibility:
    share: float = 1  # of the scores
    key_share: float = 1  # of the keys that any query of theirs sees
    band: Band | None = None
    doubt: str = ""
    needs_data: bool = False


class Rows:
    """The distinct rows of some formulas: one for each value of the digits that they depend on."""

    def __init__(self, graph: Graph, sizes: Sizes, formula: Formula) -> None:
        self._evaluate, self._keys = Evaluator(graph), sizes[2]
        layouts = layouts_in(formula)
        self.digits: list[Digit] = []
        for axis in (0, 1):
            every = digits_of(axis, sizes[axis], layouts)
            used = [d for d in every or () if any(d.stride_in(each) for each in layouts)]
            self.digits += [Digit(axis, sizes[axis], 1)] if every is None else used
        self.count = math.prod(digit.size for digit in self.digits)
        self.positions = math.prod(digit.size for digit in self.digits if digit.axis == 1)

    def sample(self) -> Tensor:
        """The first and last few, and others at random."""
        wanted = max(_LEAST_ROWS, _FIRST_LOOK // self._keys)
        if self.count <= wanted:
            return torch.arange(self.count)
        drawn = torch.randint(self.count, (wanted,), generator=torch.Generator().manual_seed(0))
        return torch.cat([torch.arange(8), self.count - 1 - torch.arange(8), drawn])

    def of(self, formula: Formula, rows: Tensor, **variables: Tensor) -> Tensor:
        device = self._evaluate.device
        coordinates = [torch.zeros_like(rows), torch.zeros_like(rows)]
        for digit, value in zip(
            self.digits, unravel(rows, [d.size for d in self.digits]), strict=True
        ):
            coordinates[digit.axis] += value * digit.weight
        grid = [each[:, None].to(device) for each in coordinates]
        found = self._evaluate(
            formula, [*grid, torch.arange(self._keys, device=device)], **variables
        )
        return torch.as_tensor(found, device=device).expand(len(rows), self._keys)


def settle_masks(graph: Graph, sizes: Sizes, written: Scores) -> tuple[Scores, Visibility]:
    """Returns the scores with every mask among their masks, and what those leave visible.

    A bias that hides scores joins the masks, and is dropped if that is all that it does.
    """
    scores = dataclasses.replace(written, biases=list(written.biases), masks=list(written.masks))
    is_unknown = False
    for bias in list(scores.biases):
        has_numbers = any(e.dtype.is_floating_point and not e.constant for e in tensors_of(bias))
        try:
            rows = Rows(graph, sizes, bias)
            values = rows.of(bias, rows.sample())
        except Unknown:
            # A bias that is computed from numbers, such as slopes, is taken to hide nothing.
            is_unknown |= not has_numbers or isinstance(bias, Source)
            continue
        if (hidden := values <= HIDDEN).any():
            scores.masks.append(call(aten.gt, bias, HIDDEN))
            if not has_numbers and (hidden | (values == 0)).all():
                scores.biases.remove(bias)
                scores.fill = float(values.min())
    known = [mask for mask in scores.masks if _is_known(graph, sizes, mask)]
    found = _visibility(graph, sizes, all_of(known)) if known else Visibility()
    if is_unknown or len(known) < len(scores.masks):
        doubt = "an attention mask is not known ahead, so what it hides is counted"
        return scores, Visibility(found.share, found.key_share, None, doubt, needs_data=True)
    return scores, found


def _is_known(graph: Graph, sizes: Sizes, mask: Formula) -> bool:
    try:
        Rows(graph, sizes, mask).of(mask, torch.zeros(1, dtype=torch.int64))
    except Unknown:
        return False
    return True


def _visibility(graph: Graph, sizes: Sizes, mask: Formula) -> Visibility:
    rows, keys = Rows(graph, sizes, mask), sizes[2]
    sample = rows.sample()
    seen = rows.of(mask, sample).cpu()
    if rows.count == rows.positions and (band := band_of(seen, sample)):
        at = torch.arange(rows.count)
        first, last = (at + band.low).clamp(0, keys), (at + band.high + 1).clamp(0, keys)
        share = int((last - first).sum()) / (rows.count * keys)
        return Visibility(share, int(last[-1] - first[0]) / keys, band)
    if rows.count * keys > _MOST_ELEMENTS:
        doubt = "an attention mask was worked out on a sample of its rows"
        return Visibility(float(seen.float().mean()), doubt=doubt)
    visible, read = 0, torch.zeros(rows.count // rows.positions, keys, dtype=torch.int32)
    for some in torch.arange(rows.count).split(max(1, _AT_ONCE // keys)):
        seen = rows.of(mask, some).cpu()
        visible += int(seen.count_nonzero())
        read.index_add_(0, some // rows.positions, seen.int())
    return Visibility(visible / (rows.count * keys), int(read.count_nonzero()) / read.numel())


def band_of(seen: Tensor, rows: Tensor) -> Band | None:
    """Returns the band that these rows of a mask are, if they are one."""
    if not seen.any():
        return None
    ahead = torch.arange(seen.shape[1], dtype=torch.int32) - rows[:, None].int()
    low, high = (int(each) for each in ahead[seen].aminmax())
    return Band(low, high) if torch.equal(seen, (low <= ahead) & (ahead <= high)) else None
