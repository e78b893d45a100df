"""The Python interface. Each function imports what it needs, so that the cheap ones start fast."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from harness.core.point import Point
from harness.core.run import Run
from harness.system.errors import BadInput
from harness.system.observer import Observer

if TYPE_CHECKING:
    import pandas

__all__ = ["BadInput", "Run", "gate", "load_runs", "measure", "roofline"]

Folder = str | os.PathLike[str] | None
_SHORT_KEYS = {"shape": "task.shape", "dtype": "task.dtype", "path": "task.path"}

_TURN = threading.RLock()

P = ParamSpec("P")
T = TypeVar("T")


def _in_turn(function: Callable[P, T]) -> Callable[P, T]:
    """Threads share Hydra's one instance, the warm workers and the device."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        __tracebackhide__ = True
        with _TURN:
            return function(*arguments, **keywords)

    return call


@_in_turn
def measure(*overrides: str, config_dir: Folder = None, **settings: Any) -> Run:
    """Measures one task and logs the run, as the command line does.

        measure("task=gemm", "task.shape.m=4096")
        measure(task="gemm", shape={"m": 4096}, dtype="fp16", incumbent=["eager", "library"])

    Raises BadInput for a request that cannot be carried out. A measurement that fails is
    returned, with `status == "failed"` and the reason in `tags["error"]`.
    """
    from harness.pipeline.run import Pipeline

    point, *more = _points(overrides, config_dir, settings)
    if more:
        raise BadInput("measure() makes one run. Call it once for each point of the sweep.")
    return Pipeline(Observer()).run(point)


@_in_turn
def gate(*overrides: str, config_dir: Folder = None, **settings: Any) -> list[Run]:
    """Judges a candidate in a test, with the arguments of `measure`. A step runs all of its rows.

        gate("gate=tirx_gemm_b200", "gate.step=4", candidate="kernels.py:hgemm_v4")

    Raises AssertionError if it is wrong, broken or too slow, and BadInput if a reference time is
    missing. The incumbents are left out, unless they are named or are the gate.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    from harness.pipeline.run import Pipeline
    from harness.report.candidate import candidate_statements

    [first, *_] = _points(overrides, config_dir, settings, expands=False)
    if not (first.request and first.request.candidate.name):
        raise BadInput("gate() needs a candidate, such as candidate='kernel.py:run'.")
    lean = () if first.request.gate.incumbent else ("incumbent=none",)
    pipeline = Pipeline(Observer())
    runs = [pipeline.run(point) for point in _points((*lean, *overrides), config_dir, settings)]
    complaints = []
    for run in (each for each in runs if not each.passed):
        said = [f"{label}: {text}" for label, text, bad in candidate_statements(run) if bad]
        complaints.append(f"{run.name}. {' '.join(said) or run.tags['error']}")
    if complaints:
        raise AssertionError("\n".join(complaints))
    return runs


@_in_turn
def roofline(
    flops: float | None = None,
    bytes: float | None = None,
    *,
    dtype: str = "bf16",
    hardware: str = "auto",
    time_us: float | None = None,
    config_dir: Folder = None,
) -> Run:
    """The floor of some matrix FLOPs and bytes or, with neither, the ceilings. Logs nothing."""
    from harness.pipeline.roofline import roofline_run

    return roofline_run(flops, bytes, dtype, hardware, time_us, _path(config_dir), Observer())


@_in_turn
def load_runs(experiment: str | None = None) -> "pandas.DataFrame":
    """A row for each run, newest first, without sweeps' parents.

    Columns have the logged names. Where a name is both a param and a metric, as a shape's
    dimensions are, the column holds the number.
    """
    import pandas

    from harness.tracking.records import Records

    def own(run: Run) -> dict[str, Any]:
        named = {key: getattr(run, key) for key in ("run_id", "name", "experiment")}
        return named | {"started": pandas.Timestamp(run.started_ms, unit="ms", tz="UTC")}

    runs = [run for run in Records(warnings.warn).runs(experiment) if not run.is_summary]
    frame = pandas.DataFrame([run.tags | run.params | run.metrics | own(run) for run in runs])
    # These exist even in a frame without a timed run, so that a filter on them never raises.
    first = ["run_id", "name", "experiment", "started", "task", "dtype", "status", "tier"]
    first += ["headroom", "time_us", "floor_us"]
    return frame.reindex(columns=[*first, *sorted(set(frame.columns) - set(first))])


def _points(
    overrides: Sequence[str], config_dir: Folder, settings: dict[str, Any], expands: bool = True
) -> list[Point]:
    from harness.config.points import points_of
    from harness.pipeline.expand import expanded, renewed

    typed = [
        each for key, value in settings.items() for each in _typed(_SHORT_KEYS.get(key, key), value)
    ]
    points = points_of([*overrides, *typed], config_dir=_path(config_dir))
    return expanded(renewed(points, Observer()), Observer()) if expands else points


def _path(folder: Folder) -> Path | None:
    return None if folder is None else Path(folder)


def _typed(key: str, value: Any) -> Iterator[str]:
    """A keyword argument, as the overrides that a person would type."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _typed(f"{key}.{name}", each)
    elif isinstance(value, float) and key in ("env.torch", "env.triton"):
        raise BadInput(f"{key} must be a string: as a number, 2.10 is 2.1.")
    elif value is not None:
        yield f"{key}={_text(value)}"


def _text(value: Any) -> str:
    from harness.config.text import quoted

    if isinstance(value, list | tuple):
        return f"[{','.join(map(_text, value))}]"
    return quoted(os.fspath(value)) if isinstance(value, str | os.PathLike) else str(value)
