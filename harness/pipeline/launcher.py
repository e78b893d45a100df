"""Makes runs and logs them."""

import dataclasses
import threading

from harness.model.errors import BadInput
from harness.model.observer import Observer
from harness.model.point import Point
from harness.model.run import Run
from harness.pipeline.devices import (
    candidate_environment,
    ceilings_for,
    environment_for,
    platform_for,
)
from harness.pipeline.entries import failed_entry, measured_entry, now_ms
from harness.pipeline.gates import with_gate_time
from harness.runner.measuring import describe, measure
from harness.runner.workers import WorkerError
from harness.tracking.connection import import_mlflow
from harness.tracking.journal import Entry
from harness.tracking.records import Records


class Launcher:
    def __init__(
        self, observer: Observer, records: Records | None = None, into: str | None = None
    ) -> None:
        """`into` is a run that `mlflow run` has opened. It becomes the first run that is logged."""
        self.observer = observer
        self.records = records or Records(observer.warn)
        self._into = into
        self._experiment: str | None = None
        # MLflow takes as long to import as the worker's torch, so the two load side by side.
        self._importing = threading.Thread(
            target=import_mlflow if self.records.uploads else None, daemon=True
        )
        self._importing.start()

    def run(self, point: Point) -> Run:
        entry = self.measure(point)
        self.observer.step("logging the run")
        return self.log(entry)

    def measure(self, point: Point) -> Entry:
        """Raises BadInput for a point that cannot be measured as it stands."""
        request, observer, started_ms, spec = point.request, self.observer, now_ms(), None
        if request is None:
            raise BadInput(point.refusal)
        try:
            environment = environment_for(request.env, observer)
            spec = describe(environment, request, observer, point.stored)
            self._importing.join()  # it would compete with a timing
            device = platform_for(request.env, request.hardware, observer).device
            spec = with_gate_time(spec, point.stored, device, observer)
            self.records.journal.prepare()
            precisions = spec.work.precisions
            measurement, made = measure(
                environment,
                spec,
                observer,
                lambda: ceilings_for(request.env, request.hardware, observer, precisions),
                candidate_environment(spec, device, observer),
            )
        except WorkerError as error:
            return failed_entry(point, str(error), started_ms, spec)
        return measured_entry(point, spec, measurement, made, started_ms)

    def log(self, entry: Entry) -> Run:
        self._importing.join()
        if self._experiment:
            entry = Entry(dataclasses.replace(entry.run, experiment=self._experiment), entry.files)
        into, self._into = self._into, None
        run = self.records.log(entry, into)
        if into:
            self._experiment = run.experiment  # a sweep's points belong beside their parent
        return run
