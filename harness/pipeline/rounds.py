"""A parent run that grows by a run at a time, for as long as a judge is open."""

import dataclasses

from harness.core.logged import request_tags
from harness.core.point import Point
from harness.core.run import JUDGE, Run
from harness.pipeline.entries import described, now_ms
from harness.pipeline.run import Pipeline
from harness.pipeline.sweep_kind import SweepKind
from harness.system.provenance import harness_tags
from harness.tracking.homes import remember_home
from harness.tracking.journal import Entry, new_id
from harness.tracking.records import as_journalled
from harness.tracking.sweeps import SweepLog
from harness.tracking.uploader import Uploader

JUDGING = SweepKind(
    recognises=lambda parent: JUDGE in parent.tags,
    why_no_resume="holds a judge's rounds. Replay one of them, or open another judge.",
)


class Rounds:
    """Journals each run at once. If its process is killed, the next command ends the parent."""

    def __init__(self, pipeline: Pipeline, point: Point) -> None:
        assert point.request
        self._records, self._count = pipeline.records, 0
        tags = {"kind": "sweep", JUDGE: point.request.task.title, **harness_tags()}
        parent = Run(
            run_id=new_id(),
            name=f"judge {point.request.task.title}",
            experiment=point.request.experiment,
            started_ms=now_ms(),
            metrics={"planned_points": 0.0},
            tags=request_tags(point.request) | point.tags | tags,
        )
        self._parent = described(parent, can_replay=False)
        self._records.journal.prepare()
        self._lock = self._records.lock_run(parent.run_id, wait=True)
        self._records.journal.add(Entry(self._parent))
        remember_home(parent.run_id, self._records.home)
        pipeline.wait_for_store()
        self._uploader = Uploader(self._records)
        self._uploader.put(self._parent)

    def add(self, entry: Entry) -> Run:
        index, self._count = self._count, self._count + 1
        metrics = {"planned_points": float(self._count)}
        self._parent = dataclasses.replace(self._parent, metrics=metrics)
        self._records.journal.update(self._parent)
        sweep_log = SweepLog(self._records.journal, self._parent)
        sweep_log.add(index, entry)
        run = sweep_log.latest(index)
        assert run
        remember_home(run.run_id, self._records.home)
        self._uploader.uploaded.clear()
        self._uploader.put(run)
        return as_journalled(run)

    def wait_for_uploads(self) -> None:
        self._uploader.wait()

    def close(self) -> None:
        assert self._lock
        is_whole = False
        try:
            sweep_log = SweepLog(self._records.journal, self._parent)
            self._records.journal.update(parent := sweep_log.closed(sweep_log.runs()))
            self._uploader.put(parent)
            is_whole = self._uploader.finish()
        finally:
            self._lock.release(is_whole)
