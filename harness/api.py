"""The Python interface. Each function imports what it needs, so that the cheap ones start fast."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from harness.core.numbers import require_positive
from harness.core.point import Point
from harness.core.run import Run
from harness.core.statistics import THRESHOLD_PCT
from harness.system.errors import BadInput
from harness.system.observer import Observer

if TYPE_CHECKING:
    import pandas

    from harness.pipeline.judge import Judge, Judgement
    from harness.pipeline.run import Pipeline

__all__ = [
    "BadInput",
    "Run",
    "apply",
    "bench",
    "compare",
    "gate",
    "history",
    "judge",
    "load_kernel",
    "load_runs",
    "measure",
    "rank",
    "roofline",
    "sweep",
]

Folder = str | os.PathLike[str] | None
_SHORT_KEYS = {"shape": "task.shape", "dtype": "task.dtype", "path": "task.path"}

_TURN = threading.RLock()

P = ParamSpec("P")
T = TypeVar("T")


def _in_turn(function: Callable[P, T]) -> Callable[P, T]:
    """Makes threads take turns in a function.

    Threads share Hydra's one instance, the warm workers and the device.
    """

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
        raise BadInput("measure() makes one run. Use sweep() for several.")
    return Pipeline(Observer()).run(point)


@_in_turn
def gate(
    *overrides: str | Callable[..., Any],
    shapes: Sequence[Mapping[str, Any]] | None = None,
    config_dir: Folder = None,
    **settings: Any,
) -> list[Run]:
    """Judges a candidate in a test, with the arguments of `measure`, at each of `shapes`.

        gate(my_softmax, task="softmax", shapes=[{"cols": 1000}], gate={"headroom": 1.5})
        gate("gate=tirx_gemm_b200", "gate.step=4", candidate="kernels.py:hgemm_v4")

    Raises AssertionError if it is wrong, broken or too slow, and BadInput if a reference time is
    missing. The incumbents are left out, unless they are named or are the gate.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    from harness.pipeline.run import Pipeline
    from harness.report.candidate import complaint_of

    words = [each for each in overrides if isinstance(each, str)]
    words += [word for each in overrides if callable(each) for word in _words({"candidate": each})]
    [first, *_] = _points(words, config_dir, settings, expands=False)
    if not (first.request and first.request.candidate.name):
        raise BadInput("gate() needs a candidate, such as candidate='kernel.py:run'.")
    lean = () if first.request.gate.incumbent else ("incumbent=none",)
    pipeline = Pipeline(Observer())
    points = _at_shapes((*lean, *words), config_dir, settings, shapes)
    runs = [pipeline.run(point) for point in points]
    complaints = [complaint_of(run) for run in runs if not run.passed]
    if complaints:
        raise AssertionError("\n".join(complaints))
    return runs


class OpenJudge:
    """What `judge` returns. Call it with each kernel, and close it or leave its `with`."""

    def __init__(self, standing: "Judge") -> None:
        self._standing = standing

    @_in_turn
    def __call__(
        self, kernel: Any = None, *, source: str | None = None, timed: bool = True
    ) -> "Judgement":
        """Judges a file, package.module:function or a callable, or else `source`.

        With `timed=False` it is only checked.
        """
        from harness.pipeline.kernel_forms import file_with_source, reference_to

        if (kernel is None) == (source is None):
            raise BadInput("give the judge either a kernel or source=.")
        reference = reference_to(kernel) if source is None else file_with_source(source)
        if not isinstance(reference, str):
            raise BadInput(f"a kernel is a path, a callable or source text, not {kernel!r}.")
        return self._standing.judge(reference, timed)

    @_in_turn
    def close(self) -> None:
        self._standing.close()

    def __enter__(self) -> "OpenJudge":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@_in_turn
def judge(
    *overrides: str,
    shapes: Sequence[Mapping[str, Any]] | None = None,
    config_dir: Folder = None,
    **settings: Any,
) -> OpenJudge:
    """Measures a task's incumbents at each shape, and returns a judge of kernels for it.

        with judge(task="softmax", shapes=[{"rows": 8}, {"rows": 4096}]) as verdict_on:
            result = verdict_on("kernel.py")

    A result has `passed`, `reason`, `speedup` and `runs`. The other arguments are `measure`'s.
    """
    from harness.pipeline.run import Pipeline

    return OpenJudge(open_judge(Pipeline(Observer()), overrides, config_dir, settings, shapes))


def open_judge(
    pipeline: "Pipeline",
    overrides: Sequence[str],
    config_dir: Folder,
    settings: dict[str, Any],
    shapes: Sequence[Mapping[str, Any]] | None,
) -> "Judge":
    from harness.pipeline.judge import Judge

    words = [*overrides, *_words(settings)]
    if any(word.lstrip("+").partition("=")[0] in ("candidate", "candidate.path") for word in words):
        raise BadInput("a judge is given its kernels one by one. Leave out candidate.")
    # The settings of a candidate and of a gate are refused without one.
    points = _at_shapes(words, config_dir, {"candidate": "run = None\n"}, shapes)
    return Judge(pipeline, points, has_shapes=shapes is not None)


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
    """Returns the floor of some matrix FLOPs and bytes or, with neither, the ceilings.

    Logs nothing.
    """
    from harness.pipeline.roofline import roofline_run

    return roofline_run(flops, bytes, dtype, hardware, time_us, _path(config_dir), Observer())


@_in_turn
def load_runs(experiment: str | None = None) -> "pandas.DataFrame":
    """Returns a row for each run, newest first, without sweeps' parents.

    Columns have the logged names. Where a name is both a param and a metric, as a shape's
    dimensions are, the column holds the number.
    """
    from harness.report.frames import runs_frame
    from harness.tracking.records import Records

    return runs_frame(
        [run for run in Records(warnings.warn).runs(experiment) if not run.is_summary]
    )


@_in_turn
def bench(
    fn: Callable[..., Any] | str | os.PathLike[str],
    *inputs: Any,
    reference: Callable[..., Any] | None = None,
    log: bool = False,
) -> Run:
    """Times `fn(*inputs)` in this process, and gives its time, floor and headroom.

    The work is counted from `reference` if there is one, and `fn` must then give its answer.
    """
    from harness.pipeline.bench import bench_run, kernel_named

    if isinstance(fn, str | os.PathLike):
        fn = kernel_named(fn)
    if not callable(fn) or not callable(reference or fn):
        raise BadInput("bench() takes a function and then its inputs, as in bench(torch.relu, x).")
    return bench_run(fn, inputs, reference, log, Observer())


@_in_turn
def rank(
    model: Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    config_dir: Folder = None,
    **settings: Any,
) -> "pandas.DataFrame":
    """Ranks the regions of `model(*inputs, **kwargs)`, as `harness rank` does, with a row for each.

    `model` may be a function, such as a training step. All that it changes is put back.
    The frame's `attrs` hold the ranking's `run_id` and the model's own figures.
    """
    from harness.pipeline.live import rank_live
    from harness.pipeline.run import Pipeline
    from harness.report.frames import regions_frame

    if not callable(model):
        raise BadInput("rank() takes a model and then its inputs, as in rank(model, x).")
    [point, *_] = _points((), config_dir, settings, expands=False)
    return regions_frame(*rank_live(Pipeline(Observer()), model, inputs, kwargs or {}, point))


@_in_turn
def apply(
    ranking_id: str,
    model: T,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    kernels: Mapping[str, Callable[..., Any] | str | os.PathLike[str]] | None = None,
    out: Folder = None,
    trust: bool = False,
) -> T:
    """Puts a ranking's kernels into a model, in place, and returns it.

    It first checks and times `model(*inputs, **kwargs)` beside eager and torch.compile, and prints
    the figures. `kernels` has your own for some regions, as functions or as FILE[:NAME]. With
    `out`, it also writes the package that `harness apply` would.
    """
    from harness.pipeline.live import apply_live
    from harness.pipeline.run import Pipeline
    from harness.report.applied import print_applied
    from harness.tracking.finding import find_run

    observer, folder = Observer(), None if out is None else Path(out).absolute()
    own = {
        region: each if callable(each) else str(Path(each).absolute())
        for region, each in (kernels or {}).items()
    }
    records, ranking = find_run(ranking_id, observer.warn)
    pipeline, call = Pipeline(observer, records), (inputs, kwargs or {})
    applied = apply_live(pipeline, ranking, model, call, own, trust, folder)
    print_applied(applied.ranking, applied.choices, applied.times, applied.form, str(folder or ""))
    return model


def load_kernel(
    task: str | os.PathLike[str],
    incumbent: str = "eager",
    *,
    file: Folder = None,
    device: str = "auto",
) -> Callable[..., Any]:
    """Returns an incumbent of a task file, or the kernel in `file`, as a function.

    It takes the task's inputs, and is built and checked in this process. `device` is auto, cuda or
    cpu.
    """
    from harness.engine.trials.loading import kernel_for

    if device not in ("auto", "cuda", "cpu"):
        raise BadInput(f"device is auto, cuda or cpu, not {device!r}.")
    own = None if file is None else str(Path(file).absolute())
    return kernel_for(Path(task).absolute(), incumbent, own, device)


@_in_turn
def sweep(*overrides: str, config_dir: Folder = None, **settings: Any) -> "pandas.DataFrame":
    """Measures every combination, as `harness -m` does, and gives the rows of `load_runs`.

        sweep("task=gemm", "task.shape.m=1024,4096")
        sweep(task=["gemm", "softmax"], dtype=["bf16", "fp16"], incumbent=["eager", "library"])

    A list or a range is swept over, unless its key takes a list. Such a key takes a list of lists.
    """
    from harness.config.experiments import with_experiment
    from harness.config.placement import split_placement
    from harness.config.points import points_of
    from harness.pipeline.dispatch import as_logged, run_many
    from harness.pipeline.expand import expanded, renewed
    from harness.pipeline.run import Pipeline
    from harness.pipeline.search import run_search
    from harness.report.frames import runs_frame

    folder, observer = _path(config_dir), Observer()
    words, _, warning = with_experiment([*overrides, *_words(settings, sweeps=True)], folder)
    if warning:
        observer.warn(warning)
    placement, words = split_placement(words, searches=True)
    if placement.resume is not None:
        raise BadInput(f"go on with it on the command line: harness resume={placement.resume}")
    if placement.sweeper:
        return runs_frame(run_search(Pipeline(observer), placement, words, folder)[1])
    points = expanded(renewed(points_of(words, True, folder), observer), observer)
    _, runs = run_many(Pipeline(observer), placement, points, {"arguments": as_logged(words)})
    return runs_frame(runs)


@_in_turn
def compare(
    *runs: str | Run,
    by: str | None = None,
    baseline: str | None = None,
    experiment: str | None = None,
    mixed: bool = False,
    threshold: float = THRESHOLD_PCT,
) -> "pandas.DataFrame":
    """Compares runs as `harness compare --csv` does, with a row for each task and implementation.

    `threshold` is in percent.
    """
    from harness.pipeline.stored import compared, require_comparable, select
    from harness.report.frames import comparison_frame

    ids = [each if isinstance(each, str) else each.run_id for each in runs]
    if not all(ids):
        raise BadInput("only logged runs can be compared. Give bench() log=True.")
    require_positive("threshold", threshold)
    require_comparable(ids, by, baseline)
    selection = select(ids, experiment, warnings.warn)
    comparisons = compared(selection, by, baseline, mixed, threshold / 100)
    for text in {text for each in comparisons for pair in each.pairs for text in pair.warnings}:
        warnings.warn(text, stacklevel=3)
    if left := sum(len(c.pairing.old_only) + len(c.pairing.new_only) for c in comparisons):
        warnings.warn(f"runs without a partner: {left}.", stacklevel=3)
    return comparison_frame(comparisons)


@_in_turn
def history(experiment: str | None = None, threshold: float = THRESHOLD_PCT) -> "pandas.DataFrame":
    """Returns a row for each step in time, as `harness history` does. `threshold` is in percent."""
    from harness.pipeline.stored import followed, select
    from harness.report.frames import history_frame
    from harness.report.history import findings_in

    require_positive("threshold", threshold)
    selection = select([], experiment, warnings.warn)
    return history_frame(findings_in(*followed(selection, 0, threshold / 100, warnings.warn)))


def _points(
    overrides: Sequence[str], config_dir: Folder, settings: dict[str, Any], expands: bool = True
) -> list[Point]:
    from harness.config.points import points_of
    from harness.pipeline.expand import expanded, renewed

    points = points_of([*overrides, *_words(settings)], config_dir=_path(config_dir))
    return expanded(renewed(points, Observer()), Observer()) if expands else points


def _at_shapes(
    overrides: Sequence[str],
    config_dir: Folder,
    settings: dict[str, Any],
    shapes: Sequence[Mapping[str, Any]] | None,
) -> list[Point]:
    """Returns the points at each shape. A shape's sizes replace those in the other arguments."""
    if shapes is None:
        return _points(overrides, config_dir, settings)
    if not (
        shapes and isinstance(shapes, list | tuple) and all(isinstance(e, Mapping) for e in shapes)
    ):
        raise BadInput("shapes is a list of dicts, as in shapes=[{'rows': 8}, {'rows': 4096}].")
    words = [*overrides, *_words(settings)]
    return [point for each in shapes for point in _points(words, config_dir, {"shape": dict(each)})]


def _path(folder: Folder) -> Path | None:
    return None if folder is None else Path(folder)


def _words(settings: dict[str, Any], sweeps: bool = False) -> list[str]:
    keyed = ((_SHORT_KEYS.get(key, key), value) for key, value in settings.items())
    return [word for key, value in keyed for word in _typed(key, value, sweeps)]


def _typed(key: str, value: Any, sweeps: bool) -> Iterator[str]:
    """Yields a keyword argument as the overrides that a person would type."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _typed(f"{key}.{name}", each, sweeps)
    elif sweeps and isinstance(value, list | range) and value and _is_swept(key, value[0]):
        texts = (word.partition("=")[2] for each in value for word in _typed(key, each, False))
        yield f"{key}={','.join(texts)}"
    elif isinstance(value, float) and key in ("env.torch", "env.triton"):
        raise BadInput(f"{key} must be a string: as a number, 2.10 is 2.1.")
    elif key in ("candidate", "candidate.path") or key.startswith("incumbent.extra."):
        from harness.pipeline.kernel_forms import reference_to

        yield from () if value is None else [f"{key}={_text(reference_to(value))}"]
    elif value is not None:
        yield f"{key}={_text(value)}"


def _is_swept(key: str, first: Any) -> bool:
    from harness.config.schema import type_of

    if isinstance(first, dict):
        raise BadInput(f"sweep over whole dicts with an override, as in '{key}={{m:1}},{{m:2}}'.")
    takes_a_list = key in ("incumbent", "devices") or type_of(key) == tuple[str, ...]
    return isinstance(first, list | tuple) or not (takes_a_list or key.startswith("task.inputs."))


def _text(value: Any) -> str:
    from harness.config.text import quoted

    if isinstance(value, list | tuple):
        return f"[{','.join(map(_text, value))}]"
    return quoted(os.fspath(value)) if isinstance(value, str | os.PathLike) else str(value)
