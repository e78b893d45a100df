"""A sweep in the journal: its plan, and a run for each attempt at each point.

An attempt's id follows from the sweep, the point and its number. So whichever process measures a
point, it is found without a search, and cannot be stored twice.
"""

import dataclasses
import hashlib
import itertools
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.regions import sums_of
from harness.analysis.scores import scores_of
from harness.analysis.summary import LABELS, summary_of_sweep
from harness.analysis.versions import mixed_code
from harness.core.codec import decode, encode
from harness.core.logged_sweeps import LoggedRanking
from harness.core.point import Point
from harness.core.run import DESCRIPTION, Run
from harness.core.spec import FORMAT_VERSION, require_known_format
from harness.system.errors import BadInput
from harness.system.text import markdown_facts
from harness.tracking.journal import Entry, Journal

_PLAN = "plan.json"
# A closed sweep's description opens with one paragraph of these lines.
_SUMMARY = tuple(markdown_facts((label, "") for label in LABELS))
_MOST_SUMMARY = 3000


@dataclass(frozen=True)
class Plan:
    points: tuple[Point, ...]
    launch: tuple[str, ...] = ()  # the arguments that say where to measure
    format_version: int = FORMAT_VERSION
    entrants: tuple[str, ...] = ()  # of a leaderboard

    def as_files(self) -> dict[str, bytes]:
        return {_PLAN: json.dumps(encode(self), allow_nan=False).encode()}


def last_attempts(runs: Sequence[Run]) -> list[Run]:
    """Returns these runs, which are oldest first, without those whose point was tried again."""
    # A finished attempt is always the last, whatever the clocks of a cluster say.
    ordered = sorted(runs, key=lambda run: run.status != "failed")
    last = {(r.tags.get("sweep"), r.tags.get("point", r.run_id)): r.run_id for r in ordered}
    kept = set(last.values())
    return [run for run in runs if run.run_id in kept]


class SweepLog:
    def __init__(self, journal: Journal, parent: Run) -> None:
        self._journal, self.parent = journal, parent
        self.total = int(parent.metrics.get("planned_points", 0))

    def plan(self) -> Plan:
        path = self._journal.artifacts(self.parent.run_id) / _PLAN
        try:
            stored = json.loads(path.read_bytes())
            require_known_format(stored["format_version"])
            return decode(Plan, stored)
        except BadInput:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise BadInput(f"{path} is missing or damaged, so the sweep cannot go on.") from error

    def attempts(self, index: int) -> list[str]:
        ids = (self._id(index, attempt) for attempt in itertools.count())
        return list(itertools.takewhile(self._journal.is_taken, ids))

    def latest(self, index: int) -> Run | None:
        """Returns a point's last attempt, or None if it has none or its record is damaged."""
        try:
            return next(map(self._journal.run, reversed(self.attempts(index))), None)
        except BadInput:
            return None

    def is_finished(self, index: int) -> bool:
        return (run := self.latest(index)) is not None and run.status != "failed"

    def runs(self) -> list[Run]:
        return list(filter(None, map(self.latest, range(self.total))))

    def add(self, index: int, entry: Entry) -> None:
        """Journals an attempt at a point, unless another process has finished it meanwhile."""
        tags = entry.run.tags | {"sweep": self.parent.run_id, "point": str(index)}
        while True:
            run_id = self._id(index, len(self.attempts(index)))
            if self.is_finished(index):
                return
            if said := entry.run.tags.get(DESCRIPTION):
                tags[DESCRIPTION] = said.replace(entry.run.run_id, run_id)
            run = dataclasses.replace(entry.run, run_id=run_id, tags=tags)
            try:
                self._journal.add(Entry(run, entry.files))
            except FileExistsError:
                continue
            return

    def closed(self, runs: list[Run]) -> Run:
        """Returns the parent, as it ends with these points."""
        failed = sum(run.status == "failed" for run in runs)
        error = f"{failed} of {self.total} points failed" if failed else None
        if len(runs) < self.total:
            error = f"stopped after {len(runs)} of {self.total} points"
        metrics = {"points": float(len(runs)), "failed_points": float(failed)}
        scores = scores_of(runs)
        if [len(each.runs) for each in scores] == [self.total] and scores[0].geometric_mean:
            metrics["candidate.speedup_geomean"] = scores[0].geometric_mean
            metrics["candidate.speedup_worst"] = scores[0].worst.metrics["candidate.speedup"]
        if self.parent.is_ranking:
            metrics |= sums_of(runs, LoggedRanking.of(self.parent).own_us)
        opened = self.reopened()
        ended = dataclasses.replace(
            opened,
            ended_ms=time.time_ns() // 10**6,
            metrics=opened.metrics | metrics,
            tags=opened.tags
            | ({"mixed_code": ", ".join(mixed)[:4000]} if (mixed := mixed_code(runs)) else {})
            | ({"status": "failed", "error": error} if error else {"status": "ok"}),
        )
        if lines := markdown_facts(summary_of_sweep(ended, runs).statements):
            summary = "  \n".join(lines)[:_MOST_SUMMARY].strip()
            ended.tags[DESCRIPTION] = f"{summary}\n\n{ended.tags.get(DESCRIPTION, '')}"
        return ended

    def reopened(self) -> Run:
        tags = {k: v for k, v in self.parent.tags.items() if k not in ("status", "error")}
        if tags.get(DESCRIPTION, "").startswith(_SUMMARY):
            tags[DESCRIPTION] = tags[DESCRIPTION].partition("\n\n")[2]
        metrics = {k: v for k, v in self.parent.metrics.items() if k.startswith("model_")}
        metrics["planned_points"] = float(self.total)
        return dataclasses.replace(self.parent, ended_ms=None, tags=tags, metrics=metrics)

    def _id(self, index: int, attempt: int) -> str:
        return hashlib.sha256(f"{self.parent.run_id}/{index}/{attempt}".encode()).hexdigest()[:32]
