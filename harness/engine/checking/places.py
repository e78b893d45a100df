"""Puts a set of a tensor's elements into words: its rows, columns, tiles or triangle."""

import math

import torch

_TILES = (256, 128, 64, 32, 16)
_PERIODS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_MOST_RANGES = 3
# A wrong tile has at least this share of wrong elements, since some are right by chance.
_FULL = 0.5
# Rows, columns or tiles are named as a whole if this share of their elements is wrong.
_DENSE = 0.8


def place_of(wrong: torch.Tensor) -> str:
    """Returns the subject of a sentence about the elements that are True."""
    count, total = int(wrong.sum()), wrong.numel()
    if count == total:
        return "Every element"
    if count == 1:
        return f"Element {wrong.nonzero()[0].tolist()}"
    hits = [_along(wrong, dim) for dim in range(wrong.dim())]
    known = [_indices(_noun(d, len(hits)), hit) for d, hit in enumerate(hits) if not hit.all()]
    box = ", in ".join(reversed([each for each in known if each]))
    if all(known) and count >= _DENSE * math.prod(int(hit.sum()) for hit in hits):
        said = box or "nearly every element"
    else:
        some = f"{count:,} elements, in {box}" if box else f"{count:,} elements, scattered"
        said = (wrong.dim() > 1 and _in_a_matrix(wrong)) or some
    return said[0].upper() + said[1:]


def _along(wrong: torch.Tensor, dim: int) -> torch.Tensor:
    others = [each for each in range(wrong.dim()) if each != dim]
    return wrong.any(others) if others else wrong


def _noun(dim: int, dims: int) -> tuple[str, str]:
    """Returns the word for one index of a dimension, and that for several."""
    if dims == 1:
        return "element", "elements"
    words = {dims - 1: ("column", "columns"), dims - 2: ("row", "rows")}
    return words.get(dim, (f"dimension {dim}'s index", f"dimension {dim}'s indices"))


def _indices(noun: tuple[str, str], hit: torch.Tensor) -> str | None:
    """Names the indices that are hit, if they are a few ranges or the same ones in each period."""
    noun_for = noun[int(hit.sum()) > 1]
    if ranges := _ranges(hit):
        return f"{noun_for} {ranges}"
    for period in (each for each in _PERIODS if 2 * each <= len(hit)):
        if torch.equal(hit[period:], hit[:-period]) and (ranges := _ranges(hit[:period])):
            return f"{noun[int(hit[:period].sum()) > 1]} {ranges} of every {period}"
    return None


def _ranges(hit: torch.Tensor) -> str | None:
    edges = torch.nn.functional.pad(hit, (1, 1)).diff()
    if int(edges.sum()) > 2 * _MOST_RANGES:
        return None
    pairs = edges.nonzero().view(-1, 2).tolist()
    return " and ".join(f"{a}" if b == a + 1 else f"{a} to {b - 1}" for a, b in pairs)


def _in_a_matrix(wrong: torch.Tensor) -> str | None:
    matrix = wrong.any(list(range(wrong.dim() - 2))) if wrong.dim() > 2 else wrong
    count = int(matrix.sum())
    for size in (each for each in _TILES if 2 * each <= max(matrix.shape)):
        wrong_in, held = _by_tile(matrix, size), _by_tile(torch.ones_like(matrix), size)
        hit = wrong_in > 0
        if (
            not hit.all()
            and count >= _DENSE * held[hit].sum()
            and (wrong_in >= _FULL * held)[hit].all()
        ):
            first = (size * hit.nonzero()[0]).tolist()
            return f"{int(hit.sum())} of {hit.numel()} tiles of {size} × {size}, from {first}"
    if count > min(matrix.shape):
        for side, outside in (("above", matrix.tril()), ("below", matrix.triu())):
            if not outside.any():
                return f"elements {side} the diagonal"
    if count == int(matrix.diagonal().sum()):
        return "elements on the diagonal"
    rows = _along(matrix, 0)
    if not rows.all() and count >= _FULL * int(rows.sum()) * matrix.shape[1]:
        return f"{int(rows.sum())} of {len(rows)} rows, from row {int(rows.nonzero()[0])}"
    return None


def _by_tile(matrix: torch.Tensor, size: int) -> torch.Tensor:
    rows, columns = matrix.shape
    padded = torch.nn.functional.pad(matrix, (0, -columns % size, 0, -rows % size))
    return padded.view(len(padded) // size, size, -1, size).sum((1, 3), dtype=torch.int32)
