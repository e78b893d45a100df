"""Finds out how a tensor's elements are arranged along some axes, by following a few of them.

Views, transposes, einsum and repeats all only move elements. So instead of a rule for each, the
positions of a few elements are followed through them, and a Layout is fitted to where they end.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# These check that the axes do not interact.
_RANDOM_POINTS = 32

Stretch = tuple[int, int]  # a size, and a stride


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    """Keeps torch's work on probes on this thread.

    It is hundreds of short operators, and waking a large host's threads can take 10 ms for each.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class Layout:
    """From coordinates to a position. An axis is a number whose digits are runs, largest first."""

    offset: int
    axes: tuple[tuple[Stretch, ...], ...]

    def along(self, axis: int, coordinate: "int | Tensor") -> "int | Tensor":
        position: int | Tensor = 0
        for size, stride in reversed(self.axes[axis]):
            if stride:
                position = position + coordinate % size * stride
            coordinate = coordinate // size
        return position

    def at(self, coordinates: Sequence[Tensor]) -> Tensor:
        parts = (self.along(axis, coordinates[axis]) for axis in range(len(self.axes)))
        return torch.as_tensor(self.offset + sum(parts), device=coordinates[0].device)

    def varies(self, axis: int) -> bool:
        return any(stride for _, stride in self.axes[axis])

    @property
    def sizes(self) -> list[int]:
        return [math.prod(size for size, _ in axis) for axis in self.axes]

    def only(self, *axes: int) -> "Layout":
        return Layout(self.offset, tuple(self.axes[axis] for axis in axes))

    def joined(self, *groups: Sequence[int]) -> "Layout":
        """Returns the layout with one axis for each group of its own axes."""
        axes = (tuple(run for axis in group for run in self.axes[axis]) for group in groups)
        return Layout(self.offset, tuple(axes))

    def nested_in(self, elements: int) -> list[tuple[int, int, int]] | None:
        """Returns it as a reshape and a slice: each dimension's size, start and stride."""
        runs = sorted((run for axis in self.axes for run in axis if run[1]), key=lambda r: -r[1])
        dims, outer = [], elements
        for size, stride in [*runs, (1, 1)]:
            start = self.offset % outer // stride
            if stride < 0 or outer % stride or start + size > outer // stride:
                return None
            dims.append((outer // stride, start, stride))
            outer = stride
        return dims


@dataclass(frozen=True)
class Digit:
    """A part of an axis, within which every layout of interest has one stride."""

    axis: int
    size: int
    weight: int

    def stride_in(self, layout: Layout) -> int:
        return int(layout.along(self.axis, self.weight))


def digits_of(axis: int, size: int, layouts: Iterable[Layout]) -> list[Digit] | None:
    """Returns the digits of an axis, the largest first. None if the layouts' do not nest."""
    cuts = {1, size}
    for layout in layouts:
        sizes = [each for each, _ in layout.axes[axis]]
        cuts |= {math.prod(sizes[start:]) for start in range(len(sizes))}
    ordered = sorted(cuts, reverse=True)
    pairs = list(itertools.pairwise(ordered))
    if any(outer % inner for outer, inner in pairs):
        return None
    return [Digit(axis, outer // inner, inner) for outer, inner in pairs]


def regrouped(layout: Layout, axes: Sequence[Sequence[Digit]], rest: int) -> Layout:
    """Returns the layout with axes of these digits, and then its own from the axis `rest` on."""
    new = tuple(tuple((d.size, d.stride_in(layout)) for d in digits) for digits in axes)
    return Layout(layout.offset, new + layout.axes[rest:])


class Probe:
    """The points that are followed: the origin, a few at random, and a line along each axis.

    A `sparse` line has only the points where a run can end, so its cost does not grow with the
    axis. That is enough where elements move by views and copies alone, and not by gathers.
    """

    def __init__(self, *sizes: int, sparse: bool = False) -> None:
        self.sizes, self.is_sparse = sizes, sparse
        lines = [torch.tensor(_run_ends(n)) if sparse else torch.arange(n) for n in sizes]
        self._starts = list(itertools.accumulate(map(len, lines), initial=1 + _RANDOM_POINTS))
        self.coordinates = [torch.zeros(self._starts[-1], dtype=torch.int64) for _ in sizes]
        for axis, size in enumerate(sizes):
            generator = torch.Generator().manual_seed(axis)
            drawn = torch.randint(size, (_RANDOM_POINTS,), generator=generator)
            self.coordinates[axis][1 : 1 + _RANDOM_POINTS] = drawn
            self.line(self.coordinates[axis], axis).copy_(lines[axis])

    def line(self, positions: Tensor, axis: int) -> Tensor:
        return positions[self._starts[axis] : self._starts[axis + 1]]

    def whole(self) -> Tensor:
        """Returns the points' positions in a tensor that has the axes as its dimensions."""
        return ravel(self.coordinates, self.sizes, self.coordinates[0])

    def varies(self, positions: Tensor, axis: int) -> bool:
        return bool((self.line(positions, axis) != positions[0]).any())

    def widened(self, positions: Tensor) -> Tensor:
        """Extends the positions of a Probe with fewer axes, as the same along the further ones."""
        return torch.cat([positions, positions[:1].expand(self._starts[-1] - len(positions))])

    def fit(self, positions: Tensor) -> Layout | None:
        offset = int(positions[0])
        lines = [self.line(positions, axis) - offset for axis in range(len(self.sizes))]
        axes = map(_sparse_runs_of, lines, self.sizes) if self.is_sparse else map(_runs_of, lines)
        layout = Layout(offset, tuple(axes))
        return layout if bool((layout.at(self.coordinates) == positions).all()) else None


def _runs_of(line: Tensor) -> tuple[Stretch, ...]:
    runs: list[Stretch] = []
    while len(line) > 1:
        stride = int(line[1])
        breaks = (line != torch.arange(len(line)) * stride).nonzero()
        size = int(breaks[0]) if len(breaks) else len(line)
        if len(line) % size:
            return ((1, 0),)  # which will not fit
        runs.insert(0, (size, stride))
        line = line[::size]
    return tuple(runs)


@functools.cache
def _run_ends(size: int) -> list[int]:
    """Returns 0, each divisor of the size, and the coordinates just before those."""
    small = [each for each in range(1, math.isqrt(size) + 1) if size % each == 0]
    divisors = {*small, *(size // each for each in small)}
    return sorted({each - 1 for each in divisors} | divisors - {size})


def _sparse_runs_of(line: Tensor, size: int) -> tuple[Stretch, ...]:
    at = dict(zip(_run_ends(size), line.tolist(), strict=True))
    runs: list[Stretch] = []
    weight = 1
    while weight < size:
        ends = (each for each in at if each > weight and each % weight == size % each == 0)
        end = next((each for each in ends if at[each] != each // weight * at[weight]), size)
        runs.insert(0, (end // weight, at[weight]))
        weight = end
    return tuple(runs)


def unravel(flat: Tensor, shape: Sequence[int]) -> list[Tensor]:
    return [flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]


def ravel(coordinates: Sequence[Tensor], shape: Sequence[int], like: Tensor) -> Tensor:
    """Returns row-major positions. As in broadcasting, dimensions of size 1 are ignored."""
    flat = torch.zeros_like(like)
    for coordinate, size in zip(coordinates[len(coordinates) - len(shape) :], shape, strict=True):
        if size > 1:
            flat = flat * size + coordinate
    return flat
