"""The FLOPs of factorisations and solves: the leading terms of the usual direct methods.

A symmetric matrix's eigenvalues count what is direct in finding them. Others, and singular values,
are mostly found by iterating, and have no rule.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

Rule = Callable[[tuple[Any, ...], Tensor], float]


def _sizes(matrices: Tensor) -> tuple[int, int, int]:
    """Returns how many there are, their longer side and their shorter."""
    return math.prod(matrices.shape[:-2]), max(matrices.shape[-2:]), min(matrices.shape[-2:])


def _lu(args: tuple[Any, ...], result: Tensor) -> float:
    count, long, short = _sizes(args[0])
    return count * (long * short**2 - short**3 / 3)


def _times_lu(factor: float) -> Rule:
    return lambda args, result: factor * _lu(args, result)


def _qr(args: tuple[Any, ...], result: Tensor) -> float:
    """Counts Householder's reflections, and as much again where Q is formed from them."""
    return (4 if result.numel() else 2) * _lu(args, result)


def _eigh(args: tuple[Any, ...], result: Tensor) -> float:
    """Counts 4n³/3 to make it tridiagonal, and 2n³ to carry the eigenvectors back."""
    has_vectors = args[2] if args[2:] else True
    return (5 if has_vectors else 2) * _lu(args, result)


def _substitutions(count: int, position: int) -> Rule:
    """Returns a rule of n² for each right-hand side. `position` is that of the n × n matrix."""
    return lambda args, result: float(count * result.numel() * args[position].shape[-1])


FACTORISATIONS: dict[str, Rule] = {
    **dict.fromkeys(["linalg_lu_factor_ex", "linalg_lu", "_linalg_det", "_linalg_slogdet"], _lu),
    **dict.fromkeys(["linalg_cholesky_ex", "cholesky", "linalg_ldl_factor_ex"], _times_lu(0.5)),
    **dict.fromkeys(["geqrf", "linalg_householder_product"], _times_lu(2)),
    "_linalg_eigh": _eigh,
    "linalg_qr": _qr,
    "linalg_inv_ex": _times_lu(3),
    "cholesky_inverse": _lu,
    "linalg_solve_triangular": _substitutions(1, 0),
    "triangular_solve": _substitutions(1, 1),
    "linalg_lu_solve": _substitutions(2, 0),
    "cholesky_solve": _substitutions(2, 1),
    "_linalg_solve_ex": lambda args, result: _lu(args, result) + _substitutions(2, 0)(args, result),
}
