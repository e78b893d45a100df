"""Ranks entrants from a leaderboard's runs: one of each task's incumbents, and one of each file."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.compare.changes import Read
from harness.analysis.compare.intervals import Ratio, speedup_of
from harness.core.measurement import Measurement
from harness.core.results import CANDIDATE, by_incumbent, results_of
from harness.core.run import Run

# Tags of a leaderboard's runs. The incumbents' run has no entrant.
TASK, ENTRANT = "leaderboard.task", "entrant"
# A submission's time is set beside the incumbents' only if these are the same.
_SHARED = {"device": "devices", "timer": "timers", "task.sha256": "versions of the task"}


@dataclass(frozen=True)
class Submission:
    """What one entrant did on one task."""

    status: str  # a candidate's, or missing
    reason: str = ""
    run: Run | None = None
    speedup: Ratio | None = None  # over the best incumbent
    over_eager: float | None = None
    recovered_pct: float = 0.0


@dataclass(frozen=True)
class Standing:
    entrant: str
    submissions: dict[str, Submission]  # for each task that counts

    @property
    def speedups(self) -> list[Ratio]:
        return [each.speedup for each in self.submissions.values() if each.speedup]

    @property
    def geometric_mean(self) -> Ratio | None:
        """The mean speed-up over its correct submissions, whose errors are independent."""
        if not (every := self.speedups):
            return None
        mean = statistics.geometric_mean(each.value for each in every)
        below = math.hypot(*(math.log(each.value / each.low) for each in every)) / len(every)
        above = math.hypot(*(math.log(each.high / each.value) for each in every)) / len(every)
        return Ratio(mean, mean / math.exp(below), mean * math.exp(above))

    @property
    def metrics(self) -> dict[str, float]:
        if not (every := list(self.submissions.values())):
            return {}
        over_eager = [each.over_eager for each in every if each.over_eager]
        counts = {
            "correct_pct": len(self.speedups),
            **{f"fast_{p}_pct": sum(each.low > p for each in self.speedups) for p in (1, 2)},
        }
        metrics = {"recovered_pct": statistics.fmean(each.recovered_pct for each in every)}
        if mean := self.geometric_mean:
            metrics |= {"speedup_geomean": mean.value, "speedup_low": mean.low}
            metrics["speedup_high"] = mean.high
        # KernelBench's own figures, which know of no interval.
        if len(over_eager) == len(self.speedups):
            counts |= {f"eager.fast_{p}_pct": sum(s > p for s in over_eager) for p in (1, 2)}
            if over_eager:
                metrics["eager.speedup_geomean"] = statistics.geometric_mean(over_eager)
        return {name: 100 * count / len(every) for name, count in counts.items()} | metrics

    def is_ahead_of(self, other: "Standing") -> bool:
        """Says whether it leads by correct submissions, or else by a speed-up beyond the noise."""
        own, theirs = self.geometric_mean, other.geometric_mean
        if len(self.speedups) != len(other.speedups) or not (own and theirs):
            return len(self.speedups) > len(other.speedups)
        noise = math.hypot(math.log(own.value / own.low), math.log(theirs.high / theirs.value))
        return math.log(own.value / theirs.value) > noise


@dataclass(frozen=True)
class Leaderboard:
    standings: list[Standing]  # the best first
    tasks: dict[str, Run]  # the incumbents' run, for each task that counts
    left_out: dict[str, str]  # why, for each that does not

    def rank_of(self, standing: Standing) -> int:
        return 1 + sum(other.is_ahead_of(standing) for other in self.standings)

    def flaws_of(self, task: str) -> str:
        runs = (each.submissions[task].run for each in self.standings)
        return next((run.tags["flaws"] for run in runs if run and "flaws" in run.tags), "")

    def as_runs(self) -> list[Run]:
        return [
            Run(
                name=f"entrant {each.entrant}",
                params={ENTRANT: each.entrant},
                metrics={"rank": float(self.rank_of(each)), **each.metrics},
                tags={"kind": "entrant", "status": "ok"},
            )
            for each in self.standings
        ]


def leaderboard_of(entrants: Sequence[str], runs: Sequence[Run], read: Read) -> Leaderboard:
    by_entry = {(run.tags[TASK], run.tags.get(ENTRANT)): run for run in runs}
    tasks, left_out = {}, {}
    submissions: dict[str, dict[str, Submission]] = {entrant: {} for entrant in entrants}
    for task in dict.fromkeys(task for task, _ in by_entry):
        incumbents = by_entry.get((task, None))
        own = {entrant: by_entry.get((task, entrant)) for entrant in entrants}
        measured = read(incumbents) if incumbents and incumbents.time_us else None
        if not (incumbents and measured):
            error = incumbents.tags.get("error") if incumbents else None
            left_out[task] = error or "its incumbents have no time"
        elif why := _why_unfair(incumbents, list(filter(None, own.values()))):
            left_out[task] = why
        else:
            tasks[task] = incumbents
            for entrant, run in own.items():
                submissions[entrant][task] = _submission(run, incumbents, measured, read)
    standings = [Standing(*each) for each in submissions.items()]
    standings.sort(key=lambda s: (-len(s.speedups), -s.metrics.get("speedup_geomean", 0)))
    return Leaderboard(standings, tasks, left_out)


def _why_unfair(incumbents: Run, submitted: list[Run]) -> str | None:
    timed = [run for run in submitted if run.timed]
    for key, things in _SHARED.items():
        if any(run.params.get(key) != incumbents.params.get(key) for run in timed):
            return f"its runs mix different {things}"
    judged = [run for run in submitted if "candidate.status" in run.tags]
    if judged and all(run.tags["candidate.status"] == "unchecked" for run in judged):
        return f"no submission could be checked: {judged[0].tags['candidate.reason']}"
    return None


def _submission(run: Run | None, incumbents: Run, theirs: Measurement, read: Read) -> Submission:
    if run is None:
        return Submission("missing")
    its = read(run) if run.timed else None
    if its is None:
        status = run.tags.get("candidate.status", "failed")
        reason = run.tags.get("candidate.reason") or run.tags.get("error", "its samples are gone")
        return Submission("failed" if status == "ok" else status, reason, run)
    candidate = by_incumbent(results_of(its))[CANDIDATE]
    best = by_incumbent(results_of(theirs))[incumbents.tags["best"]]
    assert candidate.time_us
    assert best.time_us
    eager_us, left_us = (
        incumbents.metrics.get("eager.time_us"),
        best.time_us - (incumbents.floor_us or 0),
    )
    share = (best.time_us - candidate.time_us) / left_us if left_us > 0 else 0
    return Submission(
        "ok",
        run=run,
        speedup=speedup_of(candidate, best, its, theirs),
        over_eager=eager_us / candidate.time_us if eager_us else None,
        recovered_pct=100 * min(1, max(0, share)),
    )
