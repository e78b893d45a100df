"""Runs many points under one parent run, which can be stopped at any moment and resumed."""

import contextlib
import dataclasses
from collections.abc import Sequence

from harness.core.logged import request_tags
from harness.core.point import Point
from harness.core.run import Run
from harness.pipeline.entries import described, encoded, now_ms
from harness.pipeline.executors.local import Executor
from harness.pipeline.run import Pipeline
from harness.pipeline.sweep_kind import Ending, SweepKind
from harness.system.errors import BadInput, Failure
from harness.system.provenance import harness_tags
from harness.system.secrets import without_secrets
from harness.tracking.homes import remember_home
from harness.tracking.journal import Entry, new_id
from harness.tracking.records import StoreError, as_journalled
from harness.tracking.sweeps import Plan, SweepLog
from harness.tracking.unfinished import RunLock
from harness.tracking.uploader import Uploader

# How long a stop waits for uploads. The next command makes up for the rest.
_PARTING_S = 0.7

Swept = tuple[Run, list[Run]]  # the parent, and a run for each point


class Stopped(KeyboardInterrupt):
    """A sweep was interrupted. The message says how to go on."""

    def __init__(self, message: str, runs: Sequence[Run]) -> None:
        super().__init__(message)
        self.runs = runs  # those that were finished


def run_sweep(
    pipeline: Pipeline,
    kind: SweepKind,
    plan: Plan,
    tags: dict[str, str],
    executor: Executor,
    whole: Entry | None = None,
) -> Swept:
    """Measures a plan's points under a new parent run.

    If every point is bad input, nothing is logged. The parent takes over what `whole` has.
    """
    own, files = (whole.run, whole.files) if whole else (Run(), {})
    records, points = pipeline.records, tuple(map(pipeline.situated, plan.points))
    first = next(point for point in points if point.request)
    assert first.request
    experiment = first.request.experiment
    if pipeline.into:
        pipeline.wait_for_store()
        with records.store() as store:
            experiment = store.experiment_of(pipeline.into)
        points = tuple(_in_experiment(point, experiment) for point in points)
    parent = Run(
        run_id=new_id(),
        name=own.name or _name(points),
        experiment=experiment,
        started_ms=now_ms(),
        params=own.params,
        metrics=own.metrics | {"planned_points": float(len(points))},
        tags={
            **dict(set.intersection(*(_passed_up(point) for point in points if point.request))),
            "kind": "sweep",
            **own.tags,
            **harness_tags(),
            **{key: without_secrets(text) for key, text in tags.items()},
        },
    )
    parent = described(parent, kind.can_replay)
    is_new_home = not records.home.exists()
    records.journal.prepare()
    lock = records.lock_run(parent.run_id, wait=True)  # another command may be checking it
    assert lock
    kept = dataclasses.replace(plan, points=points)
    records.journal.add(Entry(parent, files | kept.as_files()))
    remember_home(parent.run_id, records.home)
    sweep = _Sweep(pipeline, kind, SweepLog(records.journal, parent), lock, begun=False)
    try:
        return sweep.run(dict(enumerate(points)), executor)
    except BadInput:
        with contextlib.suppress(OSError):  # unless something has been put there
            for folder in [*records.home.iterdir(), records.home] if is_new_home else ():
                folder.rmdir()
        raise


def resume_sweep(
    pipeline: Pipeline,
    kind: SweepKind,
    sweep_log: SweepLog,
    points: Sequence[Point],
    executor: Executor,
) -> Swept:
    """Measures the points that are missing or have failed."""
    pipeline.wait_for_store()  # its recovery may hold the lock
    if not (lock := pipeline.records.lock_run(sweep_log.parent.run_id)):
        raise BadInput(f"sweep {sweep_log.parent.run_id} is still running.")
    sweep_log.parent = sweep_log.reopened()
    pipeline.records.journal.update(sweep_log.parent)
    left = {index: point for index, point in enumerate(points) if not sweep_log.is_finished(index)}
    return _Sweep(pipeline, kind, sweep_log, lock, begun=True).run(left, executor)


class _Sweep:
    def __init__(
        self, pipeline: Pipeline, kind: SweepKind, sweep_log: SweepLog, lock: RunLock, begun: bool
    ) -> None:
        self._pipeline, self._sweep_log, self._lock = pipeline, sweep_log, lock
        self._kind, self._records, self._begun = kind, pipeline.records, begun
        self._uploader: Uploader | None = None

    def run(self, points: dict[int, Point], executor: Executor) -> Swept:
        sweep_log, whole = self._sweep_log, False
        command = f"harness resume={sweep_log.parent.run_id}"
        can_resume = not self._kind.why_no_resume
        if can_resume:
            self._pipeline.observer.output(f"If this sweep is cut short: {command}\n")
        try:
            self._measure(points, executor)
            if not self._begun:
                raise BadInput(sweep_log.runs()[0].tags["error"])
            runs = sweep_log.runs()
            parent = self._close(runs, is_cut_short=False)
            if mixed := parent.tags.get("mixed_code"):
                said = (
                    f"this sweep mixes versions of {mixed}, which changed while it was under way."
                )
                self._pipeline.observer.warn(said)
            whole = self._uploader is not None and self._uploader.finish()
        except KeyboardInterrupt:
            whole, finished = self._part()
            runs = list(map(as_journalled, sweep_log.runs()))
            said = f"{finished} of {sweep_log.total} points are finished."
            raise Stopped(f"{said} Go on with:\n{command}" if can_resume else said, runs) from None
        except (BadInput, Failure, OSError) as error:
            unused = isinstance(error, BadInput) and not self._begun
            whole = self._discard() if unused else self._part()[0]
            raise
        finally:
            self._lock.release(whole)
        uploaded = self._uploader.uploaded if self._uploader else {}
        parent, *runs = (uploaded.get(run.run_id) or as_journalled(run) for run in (parent, *runs))
        return parent, runs

    def _measure(self, points: dict[int, Point], executor: Executor) -> None:
        sweep_log, observer = self._sweep_log, self._pipeline.observer
        held: list[Run] = []  # refusals wait until one point has turned out usable
        if self._begun:
            self._begin()
        observer.sweeping(sweep_log.total - len(points), sweep_log.total)
        with contextlib.closing(executor(sweep_log, points)) as indices:
            for done, index in enumerate(indices, sweep_log.total - len(points) + 1):
                observer.sweeping(done, sweep_log.total)
                held += filter(None, [sweep_log.latest(index)])
                if not self._begun and any("refused" not in run.tags for run in held):
                    self._begin()
                if self._uploader and held:
                    self._uploader.put(*held)
                    if "cpu" in held[-1].caveats:
                        self._uploader.wait()  # uploading would compete with the next timing
                    held = []

    def _begin(self) -> None:
        resumed, self._begun = self._begun, True
        self._pipeline.wait_for_store()
        sweep_log, records, whole = self._sweep_log, self._records, dict[str, Run]()
        with contextlib.suppress(StoreError):  # the uploader will say so
            if self._pipeline.into:
                records.upload(sweep_log.parent, self._pipeline.into)
            if resumed and not records.is_down:
                whole = records.uploaded_points(sweep_log)
        self._uploader = Uploader(records)
        self._uploader.uploaded |= whole
        earlier = sweep_log.runs() if resumed else []
        self._uploader.put(sweep_log.parent, *(run for run in earlier if run.run_id not in whole))

    def _close(self, runs: list[Run], is_cut_short: bool) -> Run:
        """Ends the parent with its kind's closing step, and journals it with its artifacts."""
        sweep_log, records = self._sweep_log, self._records
        pages = {} if is_cut_short else self._pages(runs)
        ending = Ending(sweep_log.closed(runs), runs, is_cut_short, records, sweep_log)
        parent, texts = self._kind.close(ending)
        records.journal.update(parent, encoded(pages | texts))
        if self._uploader:
            self._uploader.put(parent)
        return parent

    def _part(self) -> tuple[bool, int]:
        """Closes a sweep that is cut short.

        Returns whether all is uploaded, and how many points are finished.
        """
        runs = self._sweep_log.runs()
        finished = sum(run.status != "failed" for run in runs)
        try:
            self._close(runs, is_cut_short=True)
        except Failure:  # the disk is full
            return False, finished
        if not (self._uploader and self._uploader.finish(_PARTING_S)):
            return False, finished
        return all(run.run_id in self._uploader.uploaded for run in runs), finished

    def _discard(self) -> bool:
        """Removes the sweep from the journal unless a point was measured. Says whether it did."""
        runs = self._sweep_log.runs()
        if any("refused" not in run.tags for run in runs):
            return False
        for run in (*runs, self._sweep_log.parent):
            self._records.journal.discard(run.run_id)
        return True

    def _pages(self, runs: list[Run]) -> dict[str, str]:
        # It needs rich, which the drop-in scripts do without.
        from harness.report.page import sweep_files

        return sweep_files(self._sweep_log.parent, runs, self._records.readable_measurement)


def _passed_up(point: Point) -> set[tuple[str, str]]:
    """Returns the tags that a sweep has too, if all its points do."""
    assert point.request
    of_mlflow = {key: text for key, text in point.tags.items() if key.startswith("mlflow.")}
    return set((request_tags(point.request) | of_mlflow).items())


def _in_experiment(point: Point, experiment: str) -> Point:
    request = point.request and dataclasses.replace(point.request, experiment=experiment)
    return dataclasses.replace(point, request=request)


def _name(points: Sequence[Point]) -> str:
    """Returns the sweep's name, such as "sweep gemm over task.shape.m, hardware"."""
    first = points[0].settings
    varied = [key for key in first if any(p.settings.get(key) != first[key] for p in points)]
    tasks = {point.request.task.name for point in points if point.request}
    named = {point.settings.get("sweep") for point in points}
    if len(named) == 1 and (name := named.pop()):
        return f"sweep {name}"
    over = f"over {', '.join(varied)}" if varied else ""
    return " ".join(filter(None, ["sweep", *(tasks if len(tasks) == 1 else ()), over]))[:200]
