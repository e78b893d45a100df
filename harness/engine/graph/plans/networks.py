"""Multilinear algebra in index notation: sums of terms, each a product of factors."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.steps import Step, Value, View


@dataclass(frozen=True, order=True)
class Index:
    name: tuple[int, ...]
    size: int

    def digits(self, inner: int) -> tuple["Index", "Index"]:
        """Returns its two parts, if it is counted as `outer * inner + rest`."""
        return Index((*self.name, 0), self.size // inner), Index((*self.name, 1), inner)


@dataclass(frozen=True)
class Pick:
    """An index that is read from a tensor. With a size of 0, it can be any integer."""

    source: "Leaf"
    size: int = 0
    kept_in_range: Literal["", "wrap", "clamp"] = ""  # what brings it under its size


Atom = Index | Pick
Renaming = Mapping[Atom, "Affine"]


def size_of(indices: Iterable[Index]) -> int:
    return math.prod(each.size for each in indices)


class Affine:
    """A coordinate: a number plus a multiple of each of some indices."""

    def __init__(self, offset: int = 0, steps: Mapping[Atom, int] | None = None) -> None:
        self.offset = offset
        self.steps = {atom: by for atom, by in (steps or {}).items() if by and atom.size != 1}
        self.key = offset, frozenset(self.steps.items())

    @staticmethod
    def of(*digits: Atom) -> "Affine":
        """Returns the number that has these digits, the largest first."""
        weights = (math.prod(e.size for e in digits[at + 1 :]) for at in range(len(digits)))
        return Affine(0, dict(zip(digits, weights, strict=True)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: "Affine | int") -> "Affine":
        if isinstance(other, int):
            return Affine(self.offset + other, self.steps)
        steps = {atom: self.steps.get(atom, 0) + by for atom, by in other.steps.items()}
        return Affine(self.offset + other.offset, self.steps | steps)

    def __mul__(self, factor: int) -> "Affine":
        return Affine(self.offset * factor, {atom: by * factor for atom, by in self.steps.items()})

    def __sub__(self, other: "Affine | int") -> "Affine":
        return self + other * -1

    @property
    def picks(self) -> list[Pick]:
        return [atom for atom in self.steps if isinstance(atom, Pick)]

    @functools.cached_property
    def indices(self) -> frozenset[Index]:
        """All that it depends on, through its picks too."""
        each = ({e} if isinstance(e, Index) else e.source.indices for e in self.steps)
        return frozenset[Index]().union(*each)

    @property
    def bounds(self) -> tuple[float, float]:
        """Its least and its largest value."""
        if not all(atom.size for atom in self.steps):
            return -math.inf, math.inf
        ends = [by * (atom.size - 1) for atom, by in self.steps.items()]
        return self.offset + sum(min(e, 0) for e in ends), self.offset + sum(
            max(e, 0) for e in ends
        )

    def is_under(self, size: int) -> bool:
        return self.bounds[0] >= 0 and self.bounds[1] < size

    def renamed(self, new: Renaming) -> "Affine":
        if not any(isinstance(each, Pick) or each in self.indices for each in new):
            return self
        total = Affine(self.offset)
        for atom, by in self.steps.items():
            if atom not in new and isinstance(atom, Pick):
                atom = dataclasses.replace(atom, source=atom.source.renamed(new))
            total += new[atom] * by if atom in new else Affine(0, {atom: by})
        return total


def weighted(coordinates: Iterable[Affine], weights: Iterable[int]) -> Affine:
    return sum((each * by for each, by in zip(coordinates, weights, strict=True)), Affine())


@dataclass(frozen=True)
class Leaf:
    """Elements of a tensor of the graph. With `padding`, coordinates count from the first zero."""

    value: Value
    source: Step | None
    coordinates: tuple[Affine, ...]
    padding: tuple[tuple[int, int], ...] = ()  # before and after, for each dimension

    @property
    def view(self) -> View:
        return View(self.value, self.source, False)

    @property
    def shape(self) -> tuple[int, ...]:
        padding = self.padding or [(0, 0)] * len(self.coordinates)
        return tuple(n + sum(pad) for n, pad in zip(self.value.shape, padding, strict=True))

    @property
    def picks(self) -> list[Pick]:
        return list(dict.fromkeys(pick for each in self.coordinates for pick in each.picks))

    @functools.cached_property
    def indices(self) -> frozenset[Index]:
        return frozenset[Index]().union(*(each.indices for each in self.coordinates))

    def renamed(self, new: Renaming) -> "Leaf":
        coordinates = tuple(each.renamed(new) for each in self.coordinates)
        return dataclasses.replace(self, coordinates=coordinates)


@dataclass(frozen=True)
class Relation:
    """1 where a coordinate is zero or, if it is no equation, at least zero. Elsewhere 0.

    A one-hot tensor, a diagonal, a triangle and the windows of a transposed convolution are such.
    """

    affine: Affine
    is_equation: bool

    @property
    def indices(self) -> frozenset[Index]:
        return self.affine.indices

    @property
    def is_one_hot(self) -> bool:
        return self.is_equation and bool(self.affine.picks)

    @property
    def truth(self) -> bool | None:
        """Whether it holds, if that is the same everywhere."""
        low, high = self.affine.bounds
        if high < 0 or (self.is_equation and low > 0):
            return False
        return True if low >= 0 and (high == 0 or not self.is_equation) else None

    def renamed(self, new: Renaming) -> "Relation":
        return Relation(self.affine.renamed(new), self.is_equation)

    def solved_for(self, index: Index) -> tuple[Affine, list["Relation"]] | None:
        """Returns what an equation makes of an index, and when that lies in the index's range."""
        by = self.affine.steps.get(index, 0)
        rest = (self.affine - Affine(0, {index: by})) * -by
        if not self.is_equation or abs(by) != 1 or index in rest.indices:
            return None
        return rest, [Relation(rest, False), Relation(Affine(index.size - 1) - rest, False)]


@dataclass(frozen=True)
class Applied:
    """An operator that is not linear, on operands that are networks or plain values.

    It is elementwise, or else it works on each row, whose indices are `along`.
    """

    operator: str
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    dtype: torch.dtype
    along: tuple[Index, ...] = ()

    @property
    def operands(self) -> list["Network"]:
        return [each for each in self.args if isinstance(each, Network)]

    @functools.cached_property
    def indices(self) -> frozenset[Index]:
        return frozenset(self.along).union(*(each.indices for each in self.operands))

    def renamed(self, new: Renaming) -> "Applied":
        if any(each in new for each in self.along):
            raise Mismatch("only a part of a row is wanted")
        args = tuple(each.renamed(new) if isinstance(each, Network) else each for each in self.args)
        return dataclasses.replace(self, args=args)


Factor = Leaf | Relation | Applied


@dataclass(frozen=True)
class Term:
    coefficient: float
    factors: tuple[Factor, ...] = ()
    summed: frozenset[Index] = frozenset()

    @functools.cached_property
    def indices(self) -> frozenset[Index]:
        """Those that are not summed."""
        return frozenset[Index]().union(*(each.indices for each in self.factors)) - self.summed

    @property
    def one_hots(self) -> list[Relation]:
        return [each for each in self.factors if isinstance(each, Relation) and each.is_one_hot]

    def __mul__(self, other: "Term") -> "Term":
        coefficient = self.coefficient * other.coefficient
        return Term(coefficient, self.factors + other.factors, self.summed | other.summed)

    def without(self, factor: Factor) -> "Term":
        return dataclasses.replace(self, factors=tuple(e for e in self.factors if e != factor))

    def renamed(self, new: Renaming) -> "Term":
        factors = tuple(each.renamed(new) for each in self.factors)
        return Term(self.coefficient, factors, self.summed.difference(new))

    def substituted(self, relation: Relation, index: Index) -> "Term | None":
        """Returns it with the index replaced by what the equation makes of it, if that can be."""
        if not (solved := relation.solved_for(index)):
            return None
        (value, limits), rest = solved, self.without(relation)
        is_read = any(index in leaf.indices for each in rest.factors for leaf in leaves_of(each))
        if is_read and not value.is_under(index.size):
            if not value.picks or value != Affine.of(value.picks[0]) or value.picks[0].size:
                return None
            value = Affine.of(Pick(value.picks[0].source, index.size, "clamp"))
        return rest.renamed({index: value}) * Term(1, tuple(limits))

    def simplified(self) -> "Term | None":
        """Solves each equation for a summed index, where it can. Returns None for a zero."""
        relations = list(dict.fromkeys(e for e in self.factors if isinstance(e, Relation)))
        if not self.coefficient or any(each.truth is False for each in relations):
            return None
        for relation in relations:
            for index in sorted(self.summed & relation.indices, key=lambda e: (-e.size, e)):
                if solved := self.substituted(relation, index):
                    return solved.simplified()
        factors: list[Factor] = [each for each in self.factors if not isinstance(each, Relation)]
        factors += [each for each in relations if each.truth is None]
        unused = self.summed.difference(*(each.indices for each in factors))
        return Term(self.coefficient * size_of(unused), tuple(factors), self.summed - unused)


@dataclass(frozen=True)
class Network:
    """The elements of one tensor, as a sum of terms that is worked out in `dtype`."""

    terms: tuple[Term, ...]
    dtype: torch.dtype
    steps: frozenset[Step] = dataclasses.field(default=frozenset(), compare=False)  # within it
    cancels: bool = False  # a product of sums was multiplied out

    @functools.cached_property
    def indices(self) -> frozenset[Index]:
        return frozenset[Index]().union(*(each.indices for each in self.terms))

    def __add__(self, other: "Network") -> "Network":
        return self._with(other, self.terms + other.terms)

    def __mul__(self, other: "Network | Term") -> "Network":
        if isinstance(other, Term):
            return dataclasses.replace(self, terms=tuple(each * other for each in self.terms))
        product = self._with(other, tuple(a * b for a in self.terms for b in other.terms))
        # As in the square of a difference.
        is_square = min(len(self.terms), len(other.terms)) > 1 and bool(self.steps & other.steps)
        is_dense = not all(each.one_hots for each in product.terms)
        return dataclasses.replace(product, cancels=product.cancels or (is_square and is_dense))

    def _with(self, other: "Network", terms: tuple[Term, ...]) -> "Network":
        dtype, cancels = wider(self.dtype, other.dtype), self.cancels or other.cancels
        return Network(terms, dtype, self.steps | other.steps, cancels)

    def summed_over(self, *coordinates: Affine) -> "Network":
        return self * Term(1, (), frozenset[Index]().union(*(e.indices for e in coordinates)))

    def renamed(self, new: Renaming) -> "Network":
        if not any(isinstance(each, Pick) or each in self.indices for each in new):
            return self
        terms = tuple(each.renamed(new) for each in self.terms)
        return dataclasses.replace(self, terms=terms).simplified()

    def simplified(self) -> "Network":
        """Simplifies each term, and adds up those that are alike."""
        alike: dict[object, Term] = {}
        for term in filter(None, (each.simplified() for each in self.terms)):
            key = frozenset(Counter(term.factors).items()), term.summed
            before = alike[key].coefficient if key in alike else 0
            alike[key] = dataclasses.replace(term, coefficient=before + term.coefficient)
        return dataclasses.replace(self, terms=tuple(e for e in alike.values() if e.coefficient))

    def leaves(self) -> Iterator[Leaf]:
        """Yields each tensor that it reads, indices too."""
        for factor in (each for term in self.terms for each in term.factors):
            yield from leaves_of(factor)


def leaves_of(factor: Factor) -> Iterator[Leaf]:
    if isinstance(factor, Applied):
        yield from (leaf for operand in factor.operands for leaf in operand.leaves())
        return
    yield from [factor] if isinstance(factor, Leaf) else []
    for pick in factor.picks if isinstance(factor, Leaf) else factor.affine.picks:
        yield from leaves_of(pick.source)


def wider(one: torch.dtype, other: torch.dtype) -> torch.dtype:
    """Returns a dtype that holds both. Eight-bit floats are only for storage, and count as bf16."""
    pair = [torch.bfloat16 if e.is_floating_point and e.itemsize == 1 else e for e in (one, other)]
    return torch.promote_types(*pair)
