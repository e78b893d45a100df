"""What a ranking says of a profiler's trace, besides what it says of any model."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from harness.core.figures import counted, digits
from harness.core.logged_sweeps import LoggedRanking, LoggedRegion
from harness.core.regions import COLLECTIVE, COMPUTE, COPY

Facts = list[tuple[str, str]]
TRACE_COLUMNS = ("trace µs", "share", "left µs")
TRACE_MEANINGS = (
    "trace is the time in the trace, and left is how far that lies above the floor on the trace's "
    "card, both over all calls."
)
_KINDS = {
    COMPUTE: "compute",
    COLLECTIVE: "collectives",
    COPY: "copies to or from the host or a peer",
}
_MOST_NAMED = 8


def trace_cells(run: LoggedRegion, whole_us: float) -> list[str]:
    """Returns a row's cells under TRACE_COLUMNS."""
    if run.trace_us is None:
        return [""] * len(TRACE_COLUMNS)
    left = "" if run.trace_floor_us is None else digits(_left_us(run)) or "0"
    return [digits(run.trace_us) or "0", f"{run.trace_us / (whole_us or 1):.1%}", left]


def trace_us(runs: Iterable[LoggedRegion]) -> float:
    return sum(run.trace_us or 0 for run in runs)


def trace_facts(ranking: LoggedRanking, runs: Sequence[LoggedRegion]) -> Facts:
    facts = [("Trace", _timeline(ranking, runs))]
    if rebuilt := [run for run in runs if run.floor_us]:
        facts.append(("Rebuilt", _rebuilt(rebuilt, trace_us(runs), ranking.is_elsewhere)))
    made_up: dict[str, list[str]] = defaultdict(list)
    for run in rebuilt:
        for what in run.made_up:
            made_up[what].append(run.region)
    if made_up:
        said = "; ".join(f"{what} in {_some(names)}" for what, names in made_up.items())
        facts.append(("Made up", f"The trace lacks these, so figures may be off: {said}."))
    reasons: dict[str, list[LoggedRegion]] = defaultdict(list)
    for run in runs:
        if run.why_no_task and run.trace_kind == COMPUTE:
            reasons[run.why_no_task].append(run)
    for why, own in sorted(reasons.items(), key=lambda each: -trace_us(each[1])):
        names = _some([run.region for run in own], 2)
        facts.append(("No floor", f"{digits(trace_us(own)) or 0} µs in {names}: {why}."))
    return facts


def _timeline(ranking: LoggedRanking, runs: Sequence[LoggedRegion]) -> str:
    span_us, busy_us, rows_us = ranking.model_us or 0, ranking.model_busy_us, trace_us(runs)
    steps = f", over {counted(ranking.trace_steps, 'profiler step')}" if ranking.trace_steps else ""
    if busy_us is None:
        return f"{digits(span_us)} µs{steps}, of which {digits(rows_us)} are in the rows."
    times = {
        said: trace_us(e for e in runs if e.trace_kind == kind) for kind, said in _KINDS.items()
    }
    times["idle, while the host works"] = span_us - busy_us
    parts = [f"{digits(us)} µs ({us / span_us:.0%}) {said}" for said, us in times.items() if us > 0]
    said = f"{digits(span_us)} µs from the first kernel to the last{steps}: {', '.join(parts)}."
    if rows_us > 1.005 * busy_us:
        said += (
            f" Kernels overlap by {digits(rows_us - busy_us)} µs, which count in each one's row."
        )
    return said


def _rebuilt(runs: Sequence[LoggedRegion], whole_us: float, is_elsewhere: bool) -> str:
    own_us = trace_us(runs)
    share = f"{own_us / (whole_us or 1):.0%} of the rows' time"
    said = f"{counted(len(runs), 'region')}, with {digits(own_us)} µs or {share}."
    if placed := [run for run in runs if run.trace_floor_us is not None]:
        said += f" {digits(sum(map(_left_us, placed))) or 0} µs of that lie above their floors."
    timed = [run for run in runs if run.eager_us]
    if (then_us := trace_us(timed)) and not is_elsewhere:
        now_us = sum(run.over_all_calls(run.eager_us) for run in timed)
        off = f"{now_us / then_us - 1:+.1%} from the trace"
        said += f" Timed alone, eager takes {digits(now_us)} µs, {off}."
    return said


def _left_us(run: LoggedRegion) -> float:
    return max(0, (run.trace_us or 0) - (run.trace_floor_us or 0))


def _some(names: list[str], most: int = _MOST_NAMED) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
