"""Runs many points under one parent run, which can be stopped at any moment and resumed."""

import contextlib
import dataclasses
from collections.abc import Sequence

from harness.core.point import Point
from harness.core.run import Run
from harness.pipeline.entries import now_ms
from harness.pipeline.executors.local import Crew
from harness.pipeline.run import Launcher
from harness.system.errors import BadInput, Failure
from harness.system.folders import remember_home
from harness.system.secrets import without_secrets
from harness.tracking.journal import Entry, new_id
from harness.tracking.records import StoreError, as_journalled
from harness.tracking.sweeps import Book, Plan
from harness.tracking.unfinished import Claim
from harness.tracking.uploader import Uploader

# How long a stop waits for uploads. The next command makes up for the rest.
_PARTING_S = 0.7

Swept = tuple[Run, list[Run]]  # the parent, and a run for each point


class Stopped(KeyboardInterrupt):
    """Its message says how to go on."""


def run_sweep(launcher: Launcher, plan: Plan, tags: dict[str, str], crew: Crew) -> Swept:
    """If every point is bad input, nothing is logged."""
    records, points = launcher.records, plan.points
    experiment = next(point.request.experiment for point in points if point.request)
    if launcher.into:
        launcher.wait_for_store()
        with records.store() as store:
            experiment = store.experiment_of(launcher.into)
        points = tuple(_in_experiment(point, experiment) for point in points)
    parent = Run(
        run_id=new_id(),
        name=_name(points),
        experiment=experiment,
        started_ms=now_ms(),
        metrics={"planned_points": float(len(points))},
        tags={"kind": "sweep", **{key: without_secrets(text) for key, text in tags.items()}},
    )
    is_new_home = not records.home.exists()
    records.journal.prepare()
    claim = records.claim(parent.run_id, wait=True)  # another command may be glancing at it
    assert claim
    kept = dataclasses.replace(plan, points=tuple(map(_without_secrets, points)))
    records.journal.add(Entry(parent, kept.as_files()))
    remember_home(parent.run_id, records.home)
    sweep = _Sweep(launcher, Book(records.journal, parent), claim, begun=False)
    try:
        return sweep.run(dict(enumerate(points)), crew)
    except BadInput:
        with contextlib.suppress(OSError):  # unless something has been put there
            for folder in [*records.home.iterdir(), records.home] if is_new_home else ():
                folder.rmdir()
        raise


def resume_sweep(launcher: Launcher, book: Book, points: Sequence[Point], crew: Crew) -> Swept:
    """Measures the points that are missing or have failed."""
    launcher.wait_for_store()  # its recovery may hold the claim
    if not (claim := launcher.records.claim(book.parent.run_id)):
        raise BadInput(f"sweep {book.parent.run_id} is still running.")
    book.parent = book.reopened()
    launcher.records.journal.update(book.parent)
    left = {index: point for index, point in enumerate(points) if not book.is_finished(index)}
    return _Sweep(launcher, book, claim, begun=True).run(left, crew)


class _Sweep:
    def __init__(self, launcher: Launcher, book: Book, claim: Claim, begun: bool) -> None:
        self._launcher, self._book, self._claim = launcher, book, claim
        self._records, self._begun = launcher.records, begun
        self._uploader: Uploader | None = None

    def run(self, points: dict[int, Point], crew: Crew) -> Swept:
        book, whole = self._book, False
        command = f"harness resume={book.parent.run_id}"
        if "audit" not in book.parent.tags:
            self._launcher.observer.output(f"If this sweep is cut short: {command}\n")
        try:
            self._measure(points, crew)
            if not self._begun:
                raise BadInput(book.runs()[0].tags["error"])
            runs = book.runs()
            parent = self._close(runs, self._artifacts(runs))
            whole = self._uploader is not None and self._uploader.finish()
        except KeyboardInterrupt:
            whole, finished = self._part()
            said = f"{finished} of {book.total} points are finished. Go on with:\n{command}"
            raise Stopped(said) from None
        except (BadInput, Failure, OSError) as error:
            unused = isinstance(error, BadInput) and not self._begun
            whole = self._discard() if unused else self._part()[0]
            raise
        finally:
            self._claim.release(whole)
        uploaded = self._uploader.uploaded if self._uploader else {}
        parent, *runs = (uploaded.get(run.run_id) or as_journalled(run) for run in (parent, *runs))
        return parent, runs

    def _measure(self, points: dict[int, Point], crew: Crew) -> None:
        book, observer = self._book, self._launcher.observer
        held: list[Run] = []  # refusals wait until one point has turned out usable
        if self._begun:
            self._begin()
        observer.sweeping(book.total - len(points), book.total)
        with contextlib.closing(crew(book, points)) as indices:
            for done, index in enumerate(indices, book.total - len(points) + 1):
                observer.sweeping(done, book.total)
                held += filter(None, [book.latest(index)])
                if not self._begun and any("refused" not in run.tags for run in held):
                    self._begin()
                if self._uploader and held:
                    self._uploader.put(*held)
                    if "cpu" in held[-1].caveats:
                        self._uploader.wait()  # uploading would compete with the next timing
                    held = []

    def _begin(self) -> None:
        resumed, self._begun = self._begun, True
        self._launcher.wait_for_store()
        book, records, whole = self._book, self._records, dict[str, Run]()
        with contextlib.suppress(StoreError):  # the uploader will say so
            if self._launcher.into:
                records.upload(book.parent, self._launcher.into)
            if resumed and not records.is_down:
                whole = records.uploaded_points(book)
        self._uploader = Uploader(records)
        self._uploader.uploaded |= whole
        earlier = book.runs() if resumed else []
        self._uploader.put(book.parent, *(run for run in earlier if run.run_id not in whole))

    def _close(self, runs: list[Run], files: dict[str, bytes]) -> Run:
        parent = self._book.closed(runs)
        self._records.journal.update(parent, files)
        if self._uploader:
            self._uploader.put(parent)
        return parent

    def _part(self) -> tuple[bool, int]:
        """Whether all is uploaded, and how many points are finished."""
        runs = self._book.runs()
        finished = sum(run.status != "failed" for run in runs)
        try:
            self._close(runs, {})
        except Failure:  # the disk is full
            return False, finished
        if not (self._uploader and self._uploader.finish(_PARTING_S)):
            return False, finished
        return all(run.run_id in self._uploader.uploaded for run in runs), finished

    def _discard(self) -> bool:
        """Unless a point was measured after all. Gives whether it did."""
        runs = self._book.runs()
        if any("refused" not in run.tags for run in runs):
            return False
        for run in (*runs, self._book.parent):
            self._records.journal.discard(run.run_id)
        return True

    def _artifacts(self, runs: list[Run]) -> dict[str, bytes]:
        # It needs rich, which the drop-in scripts do without.
        from harness.report.page import sweep_files

        texts = sweep_files(self._book.parent.name, runs, self._records.readable_measurement)
        return {name: text.encode(errors="backslashreplace") for name, text in texts.items()}


def _in_experiment(point: Point, experiment: str) -> Point:
    request = point.request and dataclasses.replace(point.request, experiment=experiment)
    return dataclasses.replace(point, request=request)


def _without_secrets(point: Point) -> Point:
    """A setting that holds one is refused, but would be kept as it was typed."""
    typed = (
        without_secrets(f"{key}={value}").partition("=") for key, value in point.settings.items()
    )
    return dataclasses.replace(point, settings={key: value for key, _, value in typed})


def _name(points: Sequence[Point]) -> str:
    """Such as "sweep gemm over task.shape.m, hardware"."""
    first = points[0].settings
    varied = [key for key in first if any(p.settings.get(key) != first[key] for p in points)]
    tasks = {point.request.task.name for point in points if point.request}
    named = {point.settings.get("sweep") for point in points}
    if len(named) == 1 and (name := named.pop()):
        return f"sweep {name}"
    over = f"over {', '.join(varied)}" if varied else ""
    return " ".join(filter(None, ["sweep", *(tasks if len(tasks) == 1 else ()), over]))[:200]
