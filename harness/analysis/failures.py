"""Places a run that failed before its task was described beside the runs that it is most like."""

import dataclasses
from collections.abc import Sequence

from harness.core.meaning import Role
from harness.core.run import Run
from harness.core.settings import field_of_param, meaning_of_param

_INTERPRETER = ("env.python", "env.torch", "env.triton", "env.packages")


def with_failures_placed(runs: Sequence[Run], apart_from: str = "") -> list[Run]:
    """Gives each such run the params that it would have found out, such as its default sizes.

    They are those of the timed run that is most like it. The param `apart_from` is taken only
    from its own sweep.
    """
    timed = [run for run in runs if run.timed]
    return [
        _placed(run, timed, apart_from) if run.status == "failed" and not run.floor_us else run
        for run in runs
    ]


def _placed(failed: Run, timed: list[Run], apart_from: str) -> Run:
    if text := _in_its_sweep(failed, timed, apart_from):
        failed = dataclasses.replace(failed, params={apart_from: text} | failed.params)
    asked = {key: text for key, text in failed.params.items() if key != "timer"}
    problem = {k: v for k, v in asked.items() if meaning_of_param(k).role is Role.PROBLEM}
    alike = [run for run in timed if problem and problem.items() <= run.params.items()]
    if not alike:
        return failed

    def distance(run: Run) -> tuple[int, bool, int]:
        apart_ms = failed.started_ms - run.started_ms
        return len(asked.items() - run.params.items()), apart_ms < 0, abs(apart_ms)

    like = min(alike, key=distance)
    found = {key: text for key, text in like.params.items() if _is_found_out(key)}
    if any(asked.get(key) != like.params.get(key) for key in _INTERPRETER):
        found = {k: v for k, v in found.items() if meaning_of_param(k).role is not Role.COMPILER}
    found.pop(apart_from, None)
    pins = {name: asked[f"env.{name}"] for name in ("torch", "triton") if f"env.{name}" in asked}
    return dataclasses.replace(failed, params=failed.params | found | pins | asked)


def _in_its_sweep(failed: Run, timed: list[Run], key: str) -> str | None:
    """Returns the device or the version that all of its sweep had in the same interpreter."""
    texts = {
        run.params.get(key)
        for run in timed
        if run.tags.get("sweep", "") == failed.tags.get("sweep")
        and all(run.params.get(e) == failed.params.get(e) for e in (*_INTERPRETER, "hardware"))
    }
    return texts.pop() if len(texts) == 1 and field_of_param(key) is None else None


def _is_found_out(key: str) -> bool:
    return key in ("dtype", "timer") or key.startswith("shape.") or field_of_param(key) is None
