"""Other forms of a term, in which one of torch's better calls can do a part of it."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from harness.engine.graph.plans.networks import Affine, Index, Leaf, Pick, Relation, Term

_CHUNKS = (64, 128)  # the lengths that are tried, or the divisors nearest to them
_MOST_WINDOWS = 3
# These tell apart the names of the indices that are made here.
_SPREAD, _QUERY_CHUNK = -2, -3


@dataclass(frozen=True)
class Window:
    """One dimension of a convolution: `source = place * stride + tap * dilation`.

    If it is transposed, then `place = source * stride + tap * dilation - cropped`.
    """

    source: Index
    tap: Index
    place: Index
    stride: int
    dilation: int
    cropped: int | None = None  # None unless it is transposed


@dataclass(frozen=True)
class TermForm:
    """Terms that add up to another, once their results are scattered and their digits joined."""

    terms: tuple[Term, ...]
    windows: tuple[Window, ...] = ()
    slots: tuple[tuple[Index, Affine], ...] = ()  # the results are added up at these coordinates
    digits: tuple[Index, Index, Index] | None = None  # an index, and the two that stand for it


def forms_of(term: Term) -> Iterator[TermForm]:
    yield TermForm((term,))
    yield from _scattered(term)
    yield from _in_chunks(term)
    yield from _convolved(term)


def _scattered(term: Term) -> Iterator[TermForm]:
    """A sum over one-hot rows adds each row to the place that it picks."""
    slots = []
    for relation in term.one_hots:
        [pick, *more] = relation.affine.picks
        indices = [each for each in relation.affine.steps if isinstance(each, Index)]
        if more or len(indices) != 1 or indices[0] in term.summed:
            continue
        [index] = indices
        solved = relation.solved_for(index)
        if not solved or solved[0] != Affine.of(pick) or pick.size > index.size:
            continue
        if relation in term.factors and (rest := term.substituted(relation, index)):
            pick = pick if pick.size else Pick(pick.source, index.size, "clamp")
            slots.append((index, Affine.of(pick)))
            term = rest
    rows = frozenset[Index]().union(*(slot.indices for _, slot in slots))
    if rows & term.summed and not rows & {index for index, _ in slots}:
        slots += [(each, Affine.of(each)) for each in sorted(rows - term.summed)]
        simple = dataclasses.replace(term, summed=term.summed - rows).simplified()
        yield from [TermForm((simple,), slots=tuple(slots))] if simple else []


def _in_chunks(term: Term) -> Iterator[TermForm]:
    """A sum over a triangle is one over whole earlier chunks, and one over a chunk's triangle."""
    for relation in (each for each in term.factors if isinstance(each, Relation)):
        steps = sorted(relation.affine.steps.items(), key=lambda each: each[0] in term.summed)
        if relation.is_equation or relation.affine.offset not in (0, -1) or len(steps) != 2:
            continue
        (kept, by), (summed, other_by) = steps
        if not (isinstance(kept, Index) and isinstance(summed, Index)) or kept in term.summed:
            continue
        if {by, other_by} != {1, -1} or kept.size != summed.size or summed not in term.summed:
            continue
        divisors = [n for n in range(2, min(kept.size, 2 * max(_CHUNKS))) if kept.size % n == 0]
        lengths = {min(divisors, key=lambda n: abs(n - aim), default=0) for aim in _CHUNKS}
        for length in sorted(lengths - {0}):
            chunk, own = Index((_QUERY_CHUNK, *kept.name), kept.size).digits(length)
            other_chunk, other = Index((_QUERY_CHUNK, *summed.name), kept.size).digits(length)
            rest = term.without(relation).renamed({kept: Affine.of(chunk, own)})
            earlier = Relation(Affine(-1, {chunk: by, other_chunk: other_by}), False)
            within = Relation(Affine(relation.affine.offset, {own: by, other: other_by}), False)
            parts = (
                rest.renamed({summed: Affine.of(other_chunk, other)})
                * Term(1, (earlier,), frozenset({other_chunk, other})),
                rest.renamed({summed: Affine.of(chunk, other)})
                * Term(1, (within,), frozenset({other})),
            )
            simple = tuple(filter(None, (each.simplified() for each in parts)))
            yield TermForm(simple, digits=(kept, chunk, own))
        return


def _convolved(term: Term) -> Iterator[TermForm]:
    """Windows times weights are a convolution, and so are the equations of a transposed one."""
    windows, rest = [], term
    for relation in (each for each in term.factors if isinstance(each, Relation)):
        if window := _transposed_window(term, relation):
            windows.append(window)
            rest = rest.without(relation)
    if 0 < len(windows) == len({each.place for each in windows}) <= _MOST_WINDOWS:
        yield TermForm((rest,), tuple(windows))
    for leaf in (each for each in term.factors if isinstance(each, Leaf)):
        others = term.without(leaf)
        taps = term.summed & frozenset[Index]().union(*(e.indices for e in others.factors))
        windows, coordinates = [], list(leaf.coordinates)
        for dim, coordinate in enumerate(leaf.coordinates):
            if window := _window(coordinate, taps, term.summed):
                windows.append(window)
                own = Affine(0, {window.place: window.stride, window.tap: window.dilation})
                coordinates[dim] = coordinate - own + Affine.of(window.source)
        if 0 < len(windows) <= _MOST_WINDOWS and term.factors.count(leaf) == 1:
            whole = dataclasses.replace(leaf, coordinates=tuple(coordinates))
            sources = frozenset(each.source for each in windows)
            yield TermForm((others * Term(1, (whole,), sources),), tuple(windows))


def _window(coordinate: Affine, taps: frozenset[Index], summed: frozenset[Index]) -> Window | None:
    """Returns the window in a coordinate that has one tap of a weight and one place."""
    indices = [each for each in coordinate.steps if isinstance(each, Index)]
    own, places = [e for e in indices if e in taps], [e for e in indices if e not in summed]
    if len(own) != 1 or len(places) != 1:
        return None
    [tap], [place] = own, places
    stride, dilation = coordinate.steps[place], coordinate.steps[tap]
    if stride >= dilation * tap.size:  # the windows lie apart, and a plain product takes them
        return None
    span = stride * (place.size - 1) + dilation * (tap.size - 1) + 1
    return Window(Index((_SPREAD, *place.name), span), tap, place, stride, dilation)


def _transposed_window(term: Term, relation: Relation) -> Window | None:
    steps = {atom: by for atom, by in relation.affine.steps.items() if isinstance(atom, Index)}
    places = [each for each in steps if each not in term.summed]
    if not relation.is_equation or relation.is_one_hot or len(places) != 1 or len(steps) != 3:
        return None
    place, (tap, source) = places[0], sorted(steps.keys() - places, key=lambda each: each.name)
    if steps[place] != 1 or max(steps[source], steps[tap]) >= 0:
        return None
    return Window(source, tap, place, -steps[source], -steps[tap], relation.affine.offset)
