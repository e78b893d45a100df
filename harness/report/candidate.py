"""What became of a candidate and its gate, in words."""

from collections.abc import Sequence

from harness.analysis.scores import scores_of, settings_tried
from harness.analysis.versions import mixed_code
from harness.core.ceilings import GIGA, TERA
from harness.core.figures import counted, digits, interval, percent, prefixed, times
from harness.core.logged_run import LoggedRun
from harness.core.run import Run

# A label, a text, and whether it is bad news.
Statement = tuple[str, str, bool]
_MOSTLY_OWN_PCT = 90
_INTERPRETED_SPEEDUP = 0.1  # Triton's interpreter is far slower than this


def candidate_statements(stored: Run) -> list[Statement]:
    run = LoggedRun.of(stored)
    candidate = run.candidate
    if not candidate.status:
        return []
    if candidate.is_rejected:
        said = (candidate.status.capitalize(), f"{candidate.name}: {candidate.reason}", True)
        return [said, ("Where", candidate.where, True)] if candidate.where else [said]
    own = f"{candidate.name} is right"
    own += f", at {times(candidate.headroom)} the floor" if candidate.time_us else ", and not timed"
    for rate, scale, unit in ((candidate.gbps, GIGA, "B/s"), (candidate.tflops, TERA, "FLOP/s")):
        if rate:
            own += f", {prefixed(rate * scale, unit)}"
    statements = [("Candidate", f"{own}.", False)]
    if candidate.why:
        statements.append(("", candidate.why, False))
    statements += [("Fragile", each, False) for each in candidate.fragile]
    if candidate.own_pct is not None and candidate.own_pct < _MOSTLY_OWN_PCT:
        share = f"{100 - candidate.own_pct:.0f}% of its time is in kernels that torch launches."
        statements.append(("Torch's", share, False))
    if run.speedup:
        statements.append(("Speed-up", _speedup(run), False))
        if "cpu" in run.caveats and run.speedup < _INTERPRETED_SPEEDUP:
            statements.append(("", "On a CPU, a Triton kernel's time is its interpreter's.", False))
    if run.gate.result:
        statements.append(("Gate", _gate(run), run.gate.result == "fail"))
    return statements


def complaint_of(run: Run) -> str:
    """Says why a run with a candidate has not passed."""
    said = [f"{label}: {text}" for label, text, bad in candidate_statements(run) if bad]
    return f"{run.name}. {' '.join(said) or run.tags['error']}"


def score_statements(runs: Sequence[Run]) -> list[Statement]:
    statements = []
    for score in scores_of(runs):
        worst, shapes = LoggedRun.of(score.worst), counted(len(score.runs), "shape")
        args = [f"{name}={value}" for name, value in worst.candidate.args.items()]
        if mean := score.geometric_mean:
            text = f"{times(mean)} over {shapes} (geometric mean). "
            text += f"The worst is {times(worst.speedup)}, at {worst.name}."
        elif mixed := mixed_code(score.runs):
            text = f"no score. Its runs had different versions of {', '.join(mixed)}."
        else:
            text = f"no score. It has no speed-up at {score.missing} of {shapes}."
        statements.append(("Score", f"{' '.join([worst.candidate.name, *args])}: {text}", False))
    return statements + [("Fastest", _best_setting(each), False) for each in settings_tried(runs)]


def _best_setting(tried: list[Run]) -> str:
    """Says which of the runs, which differ only in `candidate.args`, was the fastest."""
    right = [run for run in map(LoggedRun.of, tried) if run.candidate.time_us]
    if not right:
        return f"{tried[0].name}: none of {len(tried)} settings is right."
    best, *rest = sorted(right, key=lambda run: run.candidate.time_us or 0)
    said = f"{best.name}: {best.candidate.name} with {_setting(best)}"
    said += f", at {digits(best.candidate.time_us)} µs"
    if rest:
        said += f". Next is {_setting(rest[0])}, at {digits(rest[0].candidate.time_us)} µs"
    rejected = len(tried) - len(right)
    return f"{said}." + (f" {rejected} of {len(tried)} settings have no time." if rejected else "")


def _setting(run: LoggedRun) -> str:
    args = run.candidate.args.items()
    return " ".join(f"{name}={value}" for name, value in args) or "its defaults"


def _speedup(run: LoggedRun) -> str:
    low, high = run.candidate.speedup_low, run.candidate.speedup_high
    assert low is not None
    assert high is not None
    text = f"{times(run.speedup)} over {run.best} ({interval(low, high)})."
    if low <= 1 <= high:
        return f"{text} That is within the noise."
    if (recovered := run.candidate.recovered_pct or 0) > 0:
        text += f" It recovers {percent(recovered)} of the time above the floor."
    return text


def _gate(run: LoggedRun) -> str:
    gate, own_us = run.gate, run.candidate.time_us
    if not gate.reference_us:
        return "fail: no incumbent has a time to gate against."
    assert own_us is not None
    if gate.headroom:
        limit = (
            f"The limit is {float(gate.headroom):g} times the floor of {digits(run.floor_us)} µs."
        )
        return f"{gate.result}: {digits(own_us)} µs is {times(run.candidate.headroom)}. {limit}"
    limit_us, origin = gate.tolerance * gate.reference_us, gate.origin or run.best
    text = f"{gate.result}: {digits(own_us)} µs against {digits(gate.reference_us)} µs ({origin}). "
    if gate.result == "fail" and own_us <= limit_us:
        return text + f"The timer fell back to {run.timer}, so the two do not compare."
    return text + f"The limit is {gate.tolerance:g} times that, {digits(limit_us)} µs."
