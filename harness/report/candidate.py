"""What became of a candidate and its gate, in words."""

from collections.abc import Sequence

from harness.analysis.scores import scores_of
from harness.analysis.versions import mixed_code
from harness.core.ceilings import GIGA, TERA
from harness.core.figures import counted, digits, prefixed, times
from harness.core.request import Gate
from harness.core.run import Run

# A label, a text, and whether it is bad news.
Statement = tuple[str, str, bool]


def candidate_statements(run: Run) -> list[Statement]:
    status, name = run.tags.get("candidate.status"), run.params.get("candidate")
    if status is None:
        return []
    if status != "ok":
        return [(status.capitalize(), f"{name}: {run.tags.get('candidate.reason', '')}", True)]
    metrics = run.metrics
    own = f"{name} is right, at {times(metrics['candidate.headroom'])} the floor"
    for key, scale, unit in (("gbps", GIGA, "B/s"), ("tflops", TERA, "FLOP/s")):
        if rate := metrics.get(f"candidate.{key}"):
            own += f", {prefixed(rate * scale, unit)}"
    statements = [("Candidate", f"{own}.", False)]
    if why := run.tags.get("candidate.why"):
        statements.append(("", why, False))
    if run.speedup:
        statements.append(("Speed-up", _speedup(run), False))
    if "gate" in run.tags:
        statements.append(("Gate", _gate(run), run.tags["gate"] == "fail"))
    return statements


def score_statements(runs: Sequence[Run]) -> list[Statement]:
    statements = []
    for score in scores_of(runs):
        worst, shapes = score.worst, counted(len(score.runs), "shape")
        args = [f"{k[15:]}={v}" for k, v in worst.params.items() if k.startswith("candidate.args.")]
        if mean := score.geometric_mean:
            text = f"{times(mean)} over {shapes} (geometric mean). "
            text += f"The worst is {times(worst.speedup)}, at {worst.name}."
        elif mixed := mixed_code(score.runs):
            text = f"no score. Its runs had different versions of {', '.join(mixed)}."
        else:
            text = f"no score. It has no speed-up at {score.missing} of {shapes}."
        statements.append(
            ("Score", f"{' '.join([worst.params['candidate'], *args])}: {text}", False)
        )
    return statements


def _speedup(run: Run) -> str:
    low, high = (run.metrics[f"candidate.speedup_{end}"] for end in ("low", "high"))
    text = f"{times(run.speedup)} over {run.tags['best']} (95% interval {low:.2f} to {high:.2f})."
    if low <= 1 <= high:
        return f"{text} That is within the noise."
    if (recovered := run.metrics.get("candidate.recovered_pct", 0)) > 0:
        text += f" It recovers {recovered:.0f}% of the time above the floor."
    return text


def _gate(run: Run) -> str:
    reference_us, own_us = run.metrics.get("gate.reference_us"), run.metrics["candidate.time_us"]
    if not reference_us:
        return "fail: no incumbent has a time to gate against."
    tolerance = float(run.params.get("gate.tolerance", Gate.tolerance))
    origin = run.tags.get("gate.origin") or run.tags["best"]
    text = f"{run.tags['gate']}: {digits(own_us)} µs against {digits(reference_us)} µs ({origin}). "
    if run.tags["gate"] == "fail" and own_us <= tolerance * reference_us:
        return text + f"The timer fell back to {run.params['timer']}, so the two do not compare."
    return text + f"The limit is {tolerance:g} times that, {digits(tolerance * reference_us)} µs."
