"""Finds the tensors from which Python took a loop's bounds, by their values.

What Python does with a number cannot be recorded. So each usual way to keep bounds is tried against
those that the loop had, and the one that fits is computed in the timed call.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.engine.graph.codegen.program import Block
from harness.engine.graph.evaluating import Unknown, evaluate
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.steps import Graph, View


@dataclass(frozen=True)
class Numbers:
    values: Tensor  # on the CPU
    text: Callable[[Block], str]
    is_host_read: bool = False

    def changed(self, values: Tensor, template: str) -> "Numbers":
        return Numbers(values, lambda block: template.format(self.text(block)))


def integers_in(graph: Graph) -> list[Numbers]:
    """Those that Python has read come first."""
    read = {(view.buffer, view.source): view for view in graph.host_reads}
    views = [view.seen_as(graph.bases[view.buffer][0]) for view in read.values()]
    views += [View(each, None, False) for each in graph.inputs if (each.buffer, None) not in read]
    found = []
    for index, view in enumerate(views):
        is_whole = not view.dtype.is_floating_point and view.dtype.itemsize in (2, 4, 8)
        if is_whole and len(view.shape) in (1, 2):
            with contextlib.suppress(Unknown):
                values = evaluate(graph, view).cpu().long()
                found.append(Numbers(values, _recorded(view), index < len(read)))
    return found + [fixed(each) for each in graph.lists]


def _recorded(view: View) -> Callable[[Block], str]:
    return lambda block: block.tensor(view)


def fixed(values: list[int]) -> Numbers:
    text = f"torch.tensor({values}, dtype=torch.int32, device=device)"
    return Numbers(torch.tensor(values), lambda block: block.setup().let("bounds", text))


def evenly(count: int, size: int) -> Numbers:
    """The starts of runs of one size, and then the end of the last."""
    text = f"torch.arange({count + 1}, dtype=torch.int32, device=device) * {size}"
    return Numbers(torch.arange(count + 1) * size, lambda block: block.setup().let("starts", text))


def possible_starts(given: list[Numbers]) -> Iterator[Numbers]:
    """Each ends with the end of the last run."""
    vectors = [each for each in given if each.values.dim() == 1]
    yield from vectors
    for each in vectors:
        yield each.changed(F.pad(each.values, (1, 0)), "F.pad({}, (1, 0))")
        yield each.changed(F.pad(each.values.cumsum(0), (1, 0)), "F.pad({}.cumsum(0), (1, 0))")


def possible_lengths(given: list[Numbers], page: int) -> Iterator[Numbers]:
    vectors = [each for each in given if each.values.dim() == 1]
    # Where every last page happens to be full, a simpler way would fit too.
    for pages, last in itertools.permutations(vectors, 2):
        if len(pages.values) == len(last.values) + 1 and page > 1:
            yield _whole_pages_and_a_part(pages, last, page)
    for each in vectors:
        yield each
        yield each.changed(each.values.diff(), "{}.diff()")
        yield each.changed(each.values + 1, "({} + 1)")
        yield each.changed(each.values.diff() * page, f"({{}}.diff() * {page})")


def _whole_pages_and_a_part(pages: Numbers, last: Numbers, page: int) -> Numbers:
    def text(block: Block) -> str:
        return f"(({pages.text(block)}.diff() - 1) * {page} + {last.text(block)}).clamp(min=0)"

    return Numbers(((pages.values.diff() - 1) * page + last.values).clamp(min=0), text)


def first_that(fits: Callable[[Tensor], object], tried: Iterable[Numbers], what: str) -> Numbers:
    for each in tried:
        with contextlib.suppress(IndexError):
            if fits(each.values):
                return each
    raise Mismatch(f"no input holds {what} in a known way")
