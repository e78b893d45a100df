"""Reads what a task's `work` function returns."""

import numbers
from typing import Any

from harness.core.dtypes import parse_precision
from harness.core.numbers import require_not_negative
from harness.core.work import Work
from harness.system.errors import BadInput, unknown

_KEYS = ("matrix_flops", "vector_flops", "bytes", "link_bytes")


def declared_work(declared: Any, dtype: str, tf32: bool) -> Work:
    """Validates what `work` returned, and returns it as Work.

    `tf32` says whether fp32 matrix work may run in TF32.
    """
    if not isinstance(declared, dict):
        raise BadInput(f"work() must return a dict with any of {', '.join(_KEYS)}.")
    for key in declared:
        if key not in _KEYS:
            raise unknown("key from work():", str(key), _KEYS)
    matrix = declared.get("matrix_flops", 0)
    if not isinstance(matrix, dict):
        matrix = {"tf32" if dtype == "fp32" and tf32 else dtype: matrix}
    amounts = {parse_precision(str(k)): _amount("matrix_flops", v) for k, v in matrix.items()}
    work = Work(
        matrix_flops={precision: flops for precision, flops in amounts.items() if flops},
        vector_flops=_amount("vector_flops", declared.get("vector_flops", 0)),
        vector_precision="fp64" if dtype == "fp64" else "fp32",
        bytes=_amount("bytes", declared.get("bytes", 0)),
        link_bytes=_amount("link_bytes", declared.get("link_bytes", 0)),
    )
    if not (work.flops or work.bytes or work.link_bytes):
        raise BadInput("work() declares no FLOPs and no bytes, so the task has no floor.")
    return work


def _amount(key: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise BadInput(f"{key} from work() must be a number, not {value!r}.")
    require_not_negative(f"{key} from work()", float(value))
    return float(value)
