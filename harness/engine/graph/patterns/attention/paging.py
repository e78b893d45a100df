"""Works out how a loop's sequences lie in its queries and in its cache, from a few of them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.graph.codegen.bounds import (
    Numbers,
    first_that,
    integers_in,
    possible_lengths,
    possible_starts,
)
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.patterns.attention.reading import Attention, Operand
from harness.engine.graph.patterns.attention.tokens import Traced, token_ids, traced
from harness.engine.graph.patterns.attention.weights import KEYS

_SAMPLES = 6


@dataclass(frozen=True)
class Paging:
    model: Attention  # the turn of the loop that stands for all
    queries: list[Traced]
    keys: list[Traced]  # and then the values
    query_dim: int
    key_dims: list[list[int]]  # for each of `keys`: that of pages and of slots, or of tokens
    query_starts: Numbers | None  # None if each sequence has one query
    sequences: int
    lengths: Numbers
    table: Numbers | None  # the pages that are gathered
    starts: Numbers | None  # of each sequence, in pages. None if each has `stride` tokens
    page: int
    stride: int

    def used_pages(self) -> Tensor:
        """Those that hold each sequence's keys, one sequence after another."""
        counts = (self.lengths.values + self.page - 1) // self.page
        firsts = torch.arange(self.sequences) * self.stride // self.page
        firsts = self.starts.values[:-1] if self.starts else firsts
        before = counts.cumsum(0) - counts
        used = (firsts - before).repeat_interleave(counts) + torch.arange(int(counts.sum()))
        return self.table.values.flatten()[used] if self.table else used


def paging_of(parts: list[Attention]) -> Paging:
    graph, given = parts[0].graph, integers_in(parts[0].graph)
    model = max(parts[1:], key=lambda part: part.sizes[1] * part.sizes[KEYS])
    spread = parts[1 :: max(1, len(parts) // _SAMPLES)]
    # The first turn's joins cannot be told from those before the loop.
    samples, after = list(dict.fromkeys([model, *spread, parts[-1]])), parts[0].products[0].index
    queries = [traced(graph, part.queries[0].at, after) for part in (*samples, parts[0])]
    query_dim = _query_dim(queries)
    rows = [
        (int(e.coordinates[query_dim].min()), int(e.coordinates[query_dim].max()) + 1)
        for e in queries
    ]
    query_starts, numbers = None, [start for start, _ in rows]
    sequences = queries[0].view.shape[query_dim]
    if any(end - start > 1 for start, end in rows):
        query_starts = first_that(
            lambda starts: set(rows) <= set(itertools.pairwise(starts.tolist())),
            possible_starts(given),
            "where each sequence's queries start",
        )
        every = list(itertools.pairwise(query_starts.values.tolist()))
        numbers, sequences = [every.index(each) for each in rows], len(every)

    keys = [traced(graph, part.keys[0].at, after) for part in samples]
    dims = _key_dims(keys, [part.keys[0] for part in samples])
    page = keys[0].view.shape[dims[1]] if dims[1:] else 1
    tokens = {
        number: token_ids(found, dims, _line(part.keys[0]))
        for number, found, part in zip(numbers, keys, samples, strict=False)
    }
    every_length = {part.sizes[KEYS] for part in parts}
    lengths = first_that(
        lambda each: (
            len(each) == sequences
            and every_length <= set(each.tolist())
            and all(each[number] == len(ids) for number, ids in tokens.items())
        ),
        possible_lengths(given, page),
        "each sequence's length",
    )
    tables = [each for each in given if keys[0].is_gathered or each.is_host_read]
    for table, starts, stride in _placements(given, tables, keys[0].is_gathered, sequences, page):
        if _fits(tokens, table, starts, stride, page):
            break
    else:
        raise Mismatch("no input says where each sequence's keys are in a known way")

    assert model.values
    operands = [*model.keys, model.values]
    cached = [traced(graph, each.at, after) for each in operands]
    key_dims = [
        _dims_like(found, each, tokens[numbers[0]], page)
        for found, each in zip(cached, operands, strict=True)
    ]
    own = [traced(graph, each.at, after) for each in model.queries]
    return Paging(
        model,
        own,
        cached,
        query_dim,
        key_dims,
        query_starts,
        sequences,
        lengths,
        table,
        starts,
        page,
        stride,
    )


def _line(operand: Operand) -> Tensor:
    """The points along the keys."""
    return operand.probe.line(torch.arange(len(operand.at.flat)), KEYS)


def _differing(found: list[Traced]) -> list[int]:
    """The dimensions in which the turns begin at different places."""
    if len({each.view.value for each in found}) > 1:
        raise Mismatch("its sequences are not parts of one tensor")
    dims = range(len(found[0].coordinates))
    return [dim for dim in dims if len({int(each.coordinates[dim][0]) for each in found}) > 1]


def _query_dim(queries: list[Traced]) -> int:
    dims = _differing(queries)
    if len(dims) != 1 or queries[0].is_gathered:
        raise Mismatch("its queries are not packed along one dimension")
    return dims[0]


def _key_dims(keys: list[Traced], operands: list[Operand]) -> list[int]:
    dims = set(_differing(keys))
    for found, operand in zip(keys, operands, strict=True):
        dims |= {d for d, each in enumerate(found.coordinates) if operand.probe.varies(each, KEYS)}
    if len(dims) not in (1, 2):
        raise Mismatch("its keys are neither packed nor paged")
    return sorted(dims)


def _dims_like(found: Traced, operand: Operand, tokens: Tensor, page: int) -> list[int]:
    """The dimensions along which another part of the cache has the same tokens."""
    shape = found.view.shape
    for dims in itertools.permutations(range(len(shape)), 2 if page > 1 else 1):
        is_paged_alike = page == 1 or shape[dims[1]] == page
        if is_paged_alike and torch.equal(token_ids(found, list(dims), _line(operand)), tokens):
            return list(dims)
    raise Mismatch("its keys and its values are of different tokens")


def _placements(
    given: list[Numbers], tables: list[Numbers], is_gathered: bool, sequences: int, page: int
) -> Iterator[tuple[Numbers | None, Numbers | None, int]]:
    starts = [each for each in possible_starts(given) if len(each.values) == sequences + 1]
    for table in tables:
        if len(table.values) == sequences:
            yield table, None, table.values[0].numel() * page
        if table.values.dim() == 1:
            yield from ((table, each, 0) for each in starts)
    if not is_gathered:
        yield None, None, page
        yield from ((None, each, 0) for each in starts)


def _fits(
    tokens: dict[int, Tensor], table: Numbers | None, starts: Numbers | None, stride: int, page: int
) -> bool:
    for number, ids in tokens.items():
        first = int(starts.values[number]) * page if starts else number * stride
        expected = first + torch.arange(len(ids))
        if table:
            pages = table.values.flatten()
            if first < 0 or expected[-1] // page >= len(pages):
                return False
            expected = pages[expected // page] * page + expected % page
        if not torch.equal(ids, expected) or (stride and len(ids) > stride):
            return False
    return True
