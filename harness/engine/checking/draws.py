"""Decides whether a kernel's random outputs have the reference's distribution.

Some draws of the reference are set aside as landmarks. Its other draws and the kernel's are then
alike in how far they lie from those, unless the distributions differ.
"""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.checking.bounds import Bound

Draw = Callable[[int], list[Tensor]]  # the outputs, from a seed for torch

# An output is known by this many of its elements, and by the sums of this many blocks.
_ELEMENTS, _BLOCKS = 4096, 1024
# Draws on each side. A small output needs more.
_LEAST_DRAWS, _MOST_DRAWS, _WANTED_VALUES = 64, 256, 2**16
_DRAWS_BESIDE_ONE = 32
# In standard deviations, which an honest kernel passes less than once in a million trials.
_MOST_POOLED, _MOST_IN_AN_ELEMENT, _MOST_OVER_CALLS = 6, 7.5, 8
# Of a typical distance between draws. Rounding can cause shifts of this size.
_ROUNDING_SHIFT = 0.004


def secret_seed() -> int:
    """Returns a seed that a candidate cannot predict.

    With known seeds, a candidate could work out its answers while it is imported.
    """
    return 1 + secrets.randbelow(2**31 - 1)


@dataclass(frozen=True)
class _Sketch:
    """Reduces one output to a few numbers: some of its elements, or sums of its blocks."""

    output: int
    slack: float  # relative differences up to this are rounding
    places: Tensor | None  # of the elements. None: it holds sums of blocks
    are_labels: bool = False  # such as tokens, which are either equal or not

    def of(self, outputs: list[Tensor]) -> Tensor:
        flat = outputs[self.output].flatten()
        flat = flat.abs() if flat.is_complex() else flat
        flat = flat.float() if flat.itemsize == 1 else flat
        if self.places is not None:
            return flat[self.places].double()
        size = max(1, len(flat) // _BLOCKS)
        whole = len(flat) // size * size
        blocks = flat[:whole].view(-1, size).abs(), flat[whole:].abs()[None]
        return torch.cat([each.sum(1, dtype=torch.float32) for each in blocks]).double()


class Draws:
    """Holds draws of the reference on one set of inputs, and sets a kernel's beside them."""

    def __init__(self, reference: Draw, bounds: Sequence[Bound], is_thorough: bool) -> None:
        """Draws from the reference.

        Unless `is_thorough`, it makes just enough draws to set one call's answer beside them.
        """
        first, self._sketches = reference(secret_seed()), list[_Sketch]()
        for index, (output, bound) in enumerate(zip(first, bounds, strict=True)):
            places = torch.arange(min(output.numel(), _ELEMENTS), device=output.device)
            if output.numel() > _ELEMENTS:
                generator = torch.Generator(output.device).manual_seed(secret_seed())
                places.random_(output.numel(), generator=generator)
                self._sketches.append(_Sketch(index, bound.worst, None))
            if output.numel():
                self._sketches.append(_Sketch(index, bound.worst, places, not bound.worst))
        values = max(each.numel() for each in first)
        self.count = min(_MOST_DRAWS, max(_LEAST_DRAWS, _WANTED_VALUES // max(1, values)))
        self.count = self.count if is_thorough else _DRAWS_BESIDE_ONE
        self._landmarks = self._sketched(reference, self.count // 2)
        self._own = self._sketched(reference, self.count)
        varied = zip(self._sketches, self._own, self._landmarks, strict=True)
        # The outputs that are random.
        self.random = {sketch.output for sketch, *sets in varied if _varies(torch.cat(sets))}

    def complaint(self, kernel: Draw) -> str | None:
        theirs = self._sketched(kernel, self.count)
        for position, sketch in enumerate(self._sketches):
            if sketch.output in self.random and (fault := self._fault(position, theirs[position])):
                return f"output {sketch.output} {fault} (over {self.count} draws)"
        return None

    def surprises(self, outputs: list[Tensor]) -> dict[tuple[int, int], float]:
        """Returns how unusual one answer is, in standard deviations, by output and measure."""
        by_measure: dict[tuple[int, int], float] = {}
        for position, sketch in enumerate(self._sketches):
            if sketch.output in self.random:
                scores = self._scores(position, sketch.of(outputs)[None])[0]
                by_measure |= {(sketch.output, 2 * position + i): z for i, z in enumerate(scores)}
        return by_measure

    def _sketched(self, draw: Draw, count: int) -> list[Tensor]:
        """Draws `count` times, and returns for each sketch a tensor with a row for each draw."""
        answers = (draw(secret_seed()) for _ in range(count))
        rows = [[sketch.of(outputs) for sketch in self._sketches] for outputs in answers]
        return [torch.stack(each) for each in zip(*rows, strict=True)]

    def _fault(self, position: int, theirs: Tensor) -> str | None:
        own = self._own[position]
        if not _varies(theirs) and (own != own.median(0).values).any(1).sum() > len(own) / 2:
            return "is the same on every call, and the reference's is random"
        (spread, shift), in_an_element = self._scores(position, theirs)
        if spread < -_MOST_POOLED:
            return f"takes its likely values too often, by {-spread:.0f} standard deviations"
        if spread > _MOST_POOLED:
            return f"takes unlikely values too often, by {spread:.0f} standard deviations"
        if abs(shift) > _MOST_POOLED:
            side = "large" if shift > 0 else "small"
            return f"is too {side} on average, by {abs(shift):.0f} standard deviations"
        if in_an_element > _MOST_IN_AN_ELEMENT:
            return "has a part whose distribution is not the reference's"
        return None

    def _scores(self, position: int, theirs: Tensor) -> tuple[list[float], float]:
        """Returns how far the kernel's draws lie from the reference's, in standard deviations.

        The pair is for the distance from the landmarks and for its direction. The single number is
        for the worst element.
        """
        sketch, count = self._sketches[position], len(theirs)
        known = torch.cat([self._own[position], self._landmarks[position]])
        if known.isfinite().all() and not theirs.isfinite().all():
            return [math.inf, 0.0], math.inf
        draws = _finite(torch.cat([theirs, self._own[position]]))
        landmarks = _finite(self._landmarks[position])
        size = landmarks.abs().amax(0)
        slack = sketch.slack * (size + size.median())
        distance, direction = torch.zeros_like(draws), torch.zeros_like(draws)
        for landmark in landmarks:
            gap = draws - landmark
            if sketch.are_labels:
                distance += gap != 0
            else:
                distance += (gap.abs() - slack).clamp(min=0)
                direction += (gap.abs() - slack).clamp(min=0) * gap.sign()
        distance, direction = distance / len(landmarks), direction / len(landmarks)
        unit = torch.ones_like(slack) if sketch.are_labels else distance.mean(0) + slack
        pooled = [(each / unit).nan_to_num(0).mean(1) for each in (distance, direction)]
        least = _ROUNDING_SHIFT if sketch.slack else 0
        scores = [float(_apart(each, count, least)) for each in pooled]
        return scores, float(_apart(distance, count, slack).abs().max())


class Evidence:
    """Adds up the surprises of single answers, each on inputs of its own."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, int], float] = {}
        self._calls = 0

    def complaint(self, surprises: dict[tuple[int, int], float]) -> str | None:
        self._calls += 1
        for key, surprise in surprises.items():
            self._sums[key] = self._sums.get(key, 0) + surprise
            if abs(self._sums[key]) > _MOST_OVER_CALLS * math.sqrt(self._calls):
                calls = f"over {self._calls} calls" if self._calls > 1 else "it is not finite"
                return f"output {key[0]} does not have the reference's distribution ({calls})"
        return None


def _varies(draws: Tensor) -> bool:
    return bool((_finite(draws) != _finite(draws[0])).any())


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 1e30, -1e30)


def _apart(values: Tensor, count: int, least: Tensor | float) -> Tensor:
    """Returns the first `count` rows' mean less the others', in standard deviations.

    The deviation is the one that this difference would have if all rows were shuffled.
    """
    difference = values[:count].mean(0) - values[count:].mean(0)
    variance = values.var(0) * (1 / count + 1 / (len(values) - count))
    return (difference / (variance + least**2 + 1e-30).sqrt()).nan_to_num(0)
