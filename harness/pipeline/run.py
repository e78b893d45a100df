"""Takes one point from its Request to a logged run."""

import dataclasses
import functools
import threading

from harness.analysis.gates.lookup import with_gate_time
from harness.core.events import Described
from harness.core.point import Point
from harness.core.request import Request
from harness.core.run import Run
from harness.pipeline.entries import failed_entry, measured_entry, now_ms, seen_entry
from harness.runner.describe import describe
from harness.runner.pools import DEFAULT_POOL, DevicePool
from harness.runner.standing import Standing
from harness.runner.trials import measure
from harness.runner.workers import WorkerError
from harness.system.errors import BadInput
from harness.system.observer import Observer
from harness.tracking.connection import import_mlflow
from harness.tracking.conventions import PARENT, Context, context_of, source_tags
from harness.tracking.finding import runs_named
from harness.tracking.journal import Entry
from harness.tracking.records import Records


class Pipeline:
    def __init__(
        self, observer: Observer, records: Records | None = None, into: str | None = None
    ) -> None:
        """Starts to prepare the store in the background.

        `into` is a run that `mlflow run` has opened. The run or the sweep becomes it.
        """
        self.observer, self.into = observer, into
        self.records = records or Records(observer.warn)
        self._standing = Standing()
        # MLflow takes as long to import as the worker's torch, so the two load side by side.
        self._preparing = threading.Thread(target=self._prepare, daemon=True)
        self._preparing.start()

    def _prepare(self) -> None:
        if self.records.uploads:
            import_mlflow()
            self.records.recover()

    def wait_for_store(self) -> None:
        self._preparing.join()

    def runs_named(self, run_id: str) -> list[Run]:
        return runs_named(run_id, self.observer.warn)

    @functools.cached_property
    def _context(self) -> Context:
        """The experiment and parent from MLflow's surroundings.

        Under `mlflow run` there are none, since it has chosen the experiment already.
        """
        is_open = self.records.uploads and not self.into
        return context_of(self.records.home, self.observer.warn) if is_open else Context()

    @functools.cached_property
    def _context_tags(self) -> dict[str, str]:
        return source_tags() | ({PARENT: self._context.parent} if self._context.parent else {})

    def situated(self, point: Point) -> Point:
        """Returns the point with MLflow's source tags, and in the experiment that MLflow names.

        That is the one of its variables or its active run. A point that has an experiment keeps it.
        """
        request, experiment = point.request, self._context.experiment
        is_chosen = "experiment" in point.settings or "replay_of" in point.tags
        if request and experiment and not is_chosen and request.experiment == Request().experiment:
            request = dataclasses.replace(request, experiment=experiment)
        tags = dict(self._context_tags)
        if request and request.experiment != experiment:
            tags.pop(PARENT, None)  # MLflow nests runs only within an experiment
        return dataclasses.replace(point, request=request, tags=tags | point.tags)

    def run(self, point: Point, pool: DevicePool = DEFAULT_POOL) -> Run:
        entry = self.measure(self.situated(point), pool)
        self.observer.step("logging the run")
        self.wait_for_store()
        return self.records.log(entry, self.into)

    def measure(self, point: Point, pool: DevicePool = DEFAULT_POOL) -> Entry:
        """Describes and measures one point, and returns its entry without logging it.

        Raises BadInput for a point that cannot be measured as it stands.
        """
        request, observer, started_ms, spec = point.request, self.observer, now_ms(), None
        if request is None or point.refusal:
            raise BadInput(point.refusal)
        if (region := point.stored and point.stored.region) and region.why_no_task:
            return seen_entry(point, request, region)
        try:
            described = describe(pool, request, observer, point.stored)
            spec = described.spec
            return self.measure_described(point, described, started_ms, pool)
        except WorkerError as error:
            return failed_entry(point, str(error), started_ms, spec)

    def measure_described(
        self,
        point: Point,
        described: Described,
        started_ms: int,
        pool: DevicePool = DEFAULT_POOL,
        keeps: bool = False,
    ) -> Entry:
        """Measures a point whose task has been described.

        Candidates share their incumbents' times. With `keeps`, so does a point without one.
        """
        request, observer = described.spec.request, self.observer
        self.wait_for_store()  # it would compete with a timing
        device = pool.platform_for(request.env, request.hardware, observer).device
        spec = with_gate_time(described.spec, point, device.name, described.timer, self.runs_named)
        self.records.journal.prepare()
        shares = keeps or (spec.candidate and request.cache == "warm" and not point.stored)
        try:
            measurement, made = measure(pool, spec, observer, self._standing if shares else None)
        except WorkerError as error:
            return failed_entry(point, str(error), started_ms, spec)
        made = {"graph.txt": described.listing, **made}
        return measured_entry(point, spec, measurement, made, started_ms)
