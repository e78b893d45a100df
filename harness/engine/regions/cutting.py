"""Cuts a recorded model into spans of steps that one kernel could replace.

A span's steps follow each other, in an order that gives the recorded results, so the spans can run
in turn whatever they write in place.
"""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from harness.core.regions import OPTIMISER
from harness.engine.graph.operators import FUSED_ATTENTION, GATHERS, MOVES
from harness.engine.graph.patterns import Pattern
from harness.engine.graph.steps import State, Step, View
from harness.engine.graph.tracing import copied_operand, scalar_factor, scales_channels
from harness.engine.regions.gathering import Order
from harness.engine.regions.watching import Watched

_NORM = re.compile(r"(layer|group|batch|rms|instance)_norm")
_SOFTMAX = re.compile(r"softmax|logsumexp|nll_loss")
_REDUCTIONS = ("sum", "mean", "var", "var_mean", "std", "amax", "amin", "max", "linalg_vector_norm")
_ALSO_LIGHT = re.compile(r"_backward$|dropout|hard|^glu$|prelu|_like$|^new_|^cumsum$|^all$|^any$")
_NOT_LIGHT = re.compile(r"pool|embedding|upsample|rnn")


@dataclass(frozen=True)
class Span:
    kind: str
    steps: list[Step]
    main: Step  # whose module it is listed under


def spans_of(watched: Watched, split: bool = False) -> list[Span]:
    """Returns the spans in order. Each step of the graph is in exactly one.

    With `split`, a pattern gives up whatever a product could do as its epilogue.
    """
    return _Cutter(watched, split).spans()


def readers_in(steps: list[Step]) -> dict[State, list[Step]]:
    """Returns each state's readers, and the steps that write over it and may leave a part."""
    readers = defaultdict(list)
    for step in steps:
        for view in step.operands:
            readers[view.buffer, view.source].append(step)
    return readers


class _Cutter:
    def __init__(self, watched: Watched, split: bool) -> None:
        self._watched, self._graph, self._places = watched, watched.graph, watched.places
        self._order = Order(self._graph)
        self._patterns = list(self._gathered(watched.patterns, split))
        self._steps = [step for step in self._order.steps if self._does_work(step)]
        self._at = {step: at for at, step in enumerate(self._steps)}
        self._readers = readers_in(self._steps)
        self._returned = {(view.buffer, view.source) for view in self._graph.outputs}
        self._taken: set[int] = set()
        self._spans: dict[int, Span] = {}  # by its start

    def _gathered(self, patterns: list[Pattern], split: bool) -> Iterator[tuple[str, list[Step]]]:
        """Yields the kind and the steps of each pattern that is to be a region."""
        for pattern in patterns:
            if pattern.region is None:
                continue
            if sum(bool(step.matrix_flops) for step in pattern.steps) > 1 or pattern.is_slow:
                yield pattern.region, pattern.steps  # with all that lies between them
                continue
            is_split = split and (pattern.parts or all(e.elementwise for e in pattern.steps))
            if steps := not is_split and self._order.gather(pattern.steps, _is_light):
                yield pattern.region, steps
            else:
                yield from self._gathered(pattern.parts, split)

    def _does_work(self, step: Step) -> bool:
        views = [*step.operands, *step.writes]
        on_the_host = all(each.buffer in self._watched.on_the_host for each in views)
        is_apart = on_the_host and self._graph.device.type != "cpu"
        return any(each.elements for each in step.writes) and not is_apart

    def spans(self) -> list[Span]:
        self._take_opaque()
        self._take_patterns()
        for run in self._light_runs():
            if (kind := _kind_of(self._steps[run[0] : run[-1] + 1])) in ("norm", "softmax"):
                self._take(kind, run[0], run[-1])
        for at, step in enumerate(self._steps):
            if step.matrix_flops and at not in self._taken:
                self._take_product(at)
        for run in self._chains():
            self._take(_kind_of(self._steps[run[0] : run[-1] + 1]), run[0], run[-1])
        for at in set(range(len(self._steps))) - self._taken:
            name = self._steps[at].name.strip("_").replace("_with_indices", "")
            self._take("copy" if name == "cat" else name, at, at)
        return self._with_idle_steps([span for _, span in sorted(self._spans.items())])

    def _take(self, kind: str, first: int, last: int, main: Step | None = None) -> None:
        """Makes a span of these steps or, where they are of several stages, one for each."""
        start, every = first, self._steps[first : last + 1]
        for _, run in itertools.groupby(every, self._watched.stage_of):
            steps = list(run)
            if main and main in steps:
                self._spans[start] = Span(kind, steps, main)
            else:
                own = kind if len(steps) == len(every) else _kind_of(steps)
                self._spans[start] = Span(own, steps, max(steps, key=_bytes_written))
            start += len(steps)
        self._taken.update(range(first, last + 1))

    def _with_idle_steps(self, spans: list[Span]) -> list[Span]:
        """Adds each step that gives the device nothing to do to the next span."""
        every = self._order.steps
        after = {step: at + 1 for at, step in enumerate(every)}
        bounds = itertools.pairwise([0, *(after[e.steps[-1]] for e in spans[:-1]), len(every)])
        return [
            dataclasses.replace(span, steps=every[start:end])
            for span, (start, end) in zip(spans, bounds, strict=False)
        ]

    def _take_opaque(self) -> None:
        """Takes each step of an optimiser, and each of the model's own kernels."""

        def optimiser_at(at: int) -> tuple[int, bool] | None:
            place = self._places[self._steps[at]]
            is_torchs = self._steps[at] in self._watched.updates
            is_own = self._steps[at] in self._watched.own_kernels
            return (place.call, is_torchs) if place.is_optimiser and not is_own else None

        for key, run in itertools.groupby(range(len(self._steps)), optimiser_at):
            positions = list(run)
            if key:
                self._take(OPTIMISER, positions[0], positions[-1])
        for step, kernel in self._watched.own_kernels.items():
            if step in self._at:
                self._take(kernel.name.strip("_") or "kernel", self._at[step], self._at[step])

    def _take_patterns(self) -> None:
        # Those with products come first, since others may lie among their steps.
        for kind, steps in sorted(self._patterns, key=lambda e: not _has_product(e[1])):
            self._take_around(kind, steps)
        for step in self._steps:
            if step.name == "attention" or FUSED_ATTENTION.match(step.name):
                self._take_around("attention", [step])

    def _take_around(self, kind: str, steps: list[Step]) -> None:
        """Takes the steps, all that lies between them, and the copies that serve them alone."""
        positions = [self._at[step] for step in steps if step in self._at]
        first, last = min(positions, default=0), max(positions, default=0)
        if not positions or self._taken.intersection(range(first, last + 1)):
            return
        main = self._steps[first if _has_product(steps) else last]
        while self._only_feeds(first - 1, last) and _prepares(self._steps[first - 1], kind):
            first -= 1
        while self._is_free(last + 1) and self._only_feeds(last, last + 1, is_taken=True):
            if not copied_operand(self._steps[last + 1], narrows=True):
                break
            last += 1
        self._take(kind, first, last, main)

    def _is_free(self, at: int) -> bool:
        return 0 <= at < len(self._steps) and at not in self._taken

    def _only_feeds(self, at: int, last: int, is_taken: bool = False) -> bool:
        """Returns whether its result is read, and only by steps up to `last`."""
        if not (is_taken or self._is_free(at)):
            return False
        step = self._steps[at]
        return bool(self._readers_of(step)) and not self._escapes(step, last)

    def _readers_of(self, step: Step) -> list[Step]:
        """Returns its readers in the same pass. A backward one does not bind a forward kernel."""
        is_backward = self._places[step].is_backward
        every = (e for view in step.writes for e in self._readers.get((view.buffer, step), ()))
        return [each for each in every if self._places[each].is_backward == is_backward]

    def _escapes(self, step: Step, last: int) -> bool:
        is_returned = any((view.buffer, step) in self._returned for view in step.writes)
        return is_returned or any(self._at[each] > last for each in self._readers_of(step))

    def _take_product(self, at: int) -> None:
        """Takes a product, its operands' conversions, and the longest epilogue with one result."""
        product, first, last = self._steps[at], at, at
        while self._only_feeds(first - 1, at) and _converts(self._steps[first - 1]):
            first -= 1
        own, end = {product}, at + 1
        while self._is_free(end) and _is_epilogue(step := self._steps[end], own, product):
            if not any(self._escapes(each, end) for each in own):
                last = end
            own.add(step)
            end += 1
        name = "convolution" if "convolution" in product.name else "product"
        self._take("recurrent" if product.name == "recurrent" else name, first, last, product)

    def _light_runs(self) -> list[list[int]]:
        """Returns the runs of free light steps that follow each other in one call of a module."""
        runs: list[list[int]] = []
        for at, step in enumerate(self._steps):
            if at in self._taken or not _is_light(step):
                continue
            follows = runs and runs[-1][-1] == at - 1
            if follows and self._places[self._steps[at - 1]] == self._places[step]:
                runs[-1].append(at)
            else:
                runs.append([at])
        return runs

    def _chains(self) -> list[list[int]]:
        """Returns the light runs, with each joined to the one before it if it reads from that."""
        chains: list[list[int]] = []
        for run in self._light_runs():
            sources = {view.source for at in run for view in self._steps[at].operands}
            follows = chains and chains[-1][-1] == run[0] - 1
            if follows and any(self._steps[at] in sources for at in chains[-1]):
                chains[-1] += run
            else:
                chains.append(run)
        return chains


def _has_product(steps: list[Step]) -> bool:
    return any(step.matrix_flops for step in steps)


def _bytes_written(step: Step) -> int:
    return sum(view.bytes for view in step.writes)


def _is_given(view: View) -> bool:
    return view.buffer.is_input and not view.constant


def _is_light(step: Step) -> bool:
    """Returns whether a compiler could fuse it. Appending to a cache stands alone."""
    if step.matrix_flops or step.sized_by_data or _NOT_LIGHT.search(step.name):
        return False
    if step.name == "cat":
        return not any(map(_is_given, step.operands))
    by_name = (each.search(step.name) for each in (_NORM, _SOFTMAX, _ALSO_LIGHT))
    return step.elementwise or step.name in (*MOVES, *_REDUCTIONS) or any(by_name)


def _kind_of(steps: list[Step]) -> str:
    names = {step.name for step in steps if not scales_channels(step)}
    reduces = bool(names.intersection(_REDUCTIONS))
    if any(map(_NORM.search, names)) or (reduces and names & {"rsqrt", "sqrt"}):
        return "norm"
    if any(map(_SOFTMAX.search, names)):
        return "softmax"
    return "reduction" if reduces else "elementwise"


def _converts(step: Step) -> bool:
    """Returns whether it is a cast, a copy, or the scaling of weights that were just cast."""
    if step.name == "mul":
        sources = [view.source for view in step.operands]
        return any(e and e.name == "_to_copy" and _is_given(e.operands[0]) for e in sources)
    return step.name in ("_to_copy", "clone")


def _prepares(step: Step, kind: str) -> bool:
    if kind == "experts" and (step.sized_by_data or step.name in GATHERS or step.fill is not None):
        return True
    return _converts(step) or step.name == "repeat" or bool(scalar_factor(step))


def _is_epilogue(step: Step, before: set[Step], product: Step) -> bool:
    is_pointwise = step.elementwise or scales_channels(step)
    follows = any(view.source in before for view in step.operands)
    return is_pointwise and follows and step.writes[0].elements == product.writes[0].elements
