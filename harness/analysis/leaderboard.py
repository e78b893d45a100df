"""Ranks entrants from a leaderboard's runs: one of each task's incumbents, and one of each file."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from harness.analysis.compare.changes import Read
from harness.analysis.compare.intervals import Ratio, speedup_of
from harness.core.measurement import Measurement
from harness.core.results import CANDIDATE, by_incumbent, results_of
from harness.core.run import Run

# Tags of a leaderboard's runs. The incumbents' run has no entrant.
TASK, ENTRANT = "leaderboard.task", "entrant"
RANKING_BY = "leaderboard.ranking_by"  # of a task that has a run for each of its benchmarks
# How such times count together, by GPU MODE's names.
SCORES: dict[str, Callable[[Sequence[float]], float]] = {
    "geom": statistics.geometric_mean,
    "mean": statistics.fmean,
    "last": lambda times: times[-1],
}
# A submission's time is set beside the incumbents' only if these are the same.
_SHARED = {"device": "devices", "timer": "timers", "task.sha256": "versions of the task"}
_DOUBTFUL = {"candidate_fragile", "candidate_below_floor"}


@dataclass(frozen=True)
class Submission:
    """What one entrant did on one task."""

    status: str  # a candidate's, or missing
    reason: str = ""
    run: Run | None = None  # of several, the one that failed, a doubtful one or the last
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
    tasks: dict[str, Run]  # the incumbents' last run, for each task that counts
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
    """Ranks the entrants. `runs` are in the order of their points, and so of the benchmarks."""
    by_entry: dict[tuple[str, str | None], list[Run]] = defaultdict(list)
    for run in runs:
        by_entry[run.tags[TASK], run.tags.get(ENTRANT)].append(run)
    tasks, left_out = {}, {}
    submissions: dict[str, dict[str, Submission]] = {entrant: {} for entrant in entrants}
    for task in dict.fromkeys(task for task, _ in by_entry):
        incumbents = by_entry[task, None]
        own = {entrant: by_entry[task, entrant] for entrant in entrants}
        measured = [found for run in incumbents if run.time_us and (found := read(run))]
        if not incumbents or len(measured) < len(incumbents):
            errors = (run.tags["error"] for run in incumbents if "error" in run.tags)
            left_out[task] = next(errors, "its incumbents have no time")
        elif why := _why_unfair(incumbents, [run for each in own.values() for run in each]):
            left_out[task] = why
        else:
            tasks[task] = incumbents[-1]
            for entrant, its in own.items():
                submissions[entrant][task] = _submission(its, incumbents, measured, read)
    standings = [Standing(*each) for each in submissions.items()]
    standings.sort(key=lambda s: (-len(s.speedups), -s.metrics.get("speedup_geomean", 0)))
    return Leaderboard(standings, tasks, left_out)


def _why_unfair(incumbents: list[Run], submitted: list[Run]) -> str | None:
    timed = [run for run in submitted if run.timed]
    for key, things in _SHARED.items():
        if len({run.params.get(key) for run in (*incumbents, *timed)}) > 1:
            return f"its runs mix different {things}"
    judged = [run for run in submitted if "candidate.status" in run.tags]
    if judged and all(run.tags["candidate.status"] == "unchecked" for run in judged):
        return f"no submission could be checked: {judged[0].tags['candidate.reason']}"
    return None


def _submission(
    runs: list[Run], incumbents: list[Run], theirs: list[Measurement], read: Read
) -> Submission:
    """Scores one file over a task's benchmarks. It must have a time at each."""
    if len(runs) < len(incumbents):
        return Submission("missing")
    ratios = []
    for run, beside, measured in zip(runs, incumbents, theirs, strict=True):
        if not (run.timed and (its := read(run))):
            status = run.tags.get("candidate.status", "failed")
            why = run.tags.get("candidate.reason") or run.tags.get("error", "its samples are gone")
            return Submission("failed" if status == "ok" else status, why, run)
        candidate = by_incumbent(results_of(its))[CANDIDATE]
        best = by_incumbent(results_of(measured))[beside.tags["best"]]
        ratios.append(speedup_of(candidate, best, its, measured))
    score = SCORES[incumbents[0].tags.get(RANKING_BY, "geom")]
    best_times, floors, eager_times = (
        [run.metrics.get(key, 0) for run in incumbents]
        for key in ("time_us", "floor_us", "eager.time_us")
    )

    def own_us(speedups: Iterable[float]) -> float:
        return score([us / speedup for us, speedup in zip(best_times, speedups, strict=True)])

    best_us, time_us = score(best_times), own_us(each.value for each in ratios)
    # The bounds add up as if all benchmarks erred in one direction.
    low, high = (best_us / own_us(e) for e in zip(*((r.low, r.high) for r in ratios), strict=True))
    left_us = best_us - score(floors)
    share = (best_us - time_us) / left_us if left_us > 0 else 0
    return Submission(
        "ok",
        run=max(reversed(runs), key=lambda run: len(_DOUBTFUL.intersection(run.caveats))),
        speedup=Ratio(best_us / time_us, low, high),
        over_eager=score(eager_times) / time_us if all(eager_times) else None,
        recovered_pct=100 * min(1, max(0, share)),
    )
