"""What `apply` prints."""

from collections.abc import Sequence

from harness.analysis.regions import Choice
from harness.analysis.shipping import Times, best_of_torch, wins
from harness.core.figures import digits, times
from harness.core.logged_sweeps import LoggedRanking
from harness.core.regions import EAGER, FORMS, KERNELS, LEFT_TO_INDUCTOR, PLAIN, Form, without_masks
from harness.core.run import Run
from harness.report.console import print_facts, print_table, say
from harness.report.formats import filled_columns
from harness.report.regions import Facts, title_of

_UNTIMED = (
    "Not timed, since the model was ranked from Python: harness.apply(ID, model, *inputs) does "
    "that. Each kernel is checked on its first call."
)


def print_applied(
    parent: Run, choices: Sequence[Choice], timed: Times, form: Form, wrote: str
) -> None:
    ranking = LoggedRanking.of(parent)
    say(title_of(ranking), "bold")
    say()
    _print_kernels(choices, timed)
    say()
    facts: Facts = [("Outputs", _UNTIMED)]
    if timed:
        _print_forms(timed, form)
        say()
        facts = [*_verdict(timed, form), *_prediction(ranking, form), *_reasons(timed)]
    facts += [("Warning", line) for line in ranking.warnings]
    print_facts([*facts, *([("Wrote", wrote)] if wrote else [])])


def _print_kernels(choices: Sequence[Choice], timed: Times) -> None:
    changed = [each for each in choices if each.kernel not in LEFT_TO_INDUCTOR]
    if not changed:
        say("No kernel beat both eager and Inductor in any region.")
        return
    changed.sort(key=lambda each: each.calls * (each.time_us - each.left_us))
    uses = timed[KERNELS.name].uses if KERNELS.name in timed else ()
    matched = {each.region: str(sum(each.places.values())) for each in uses}
    headers = "region", "calls", "matched", "kernel", "eager µs", "without µs", "with kernel µs"
    rows = [
        [e.region, str(e.calls), matched.get(e.region, ""), e.kernel]
        + [digits(us) for us in (e.eager_us, e.left_us, e.time_us)]
        for e in changed
    ]
    print_table(headers, rows, (*headers[1:3], *headers[4:]))


def _print_forms(timed: Times, shipped: Form) -> None:
    headers = "model", "µs", "95% interval", "kernels run µs", "error", ""
    rows = []
    for form in FORMS:
        if (each := timed.get(form.name)) and each.time_us:
            interval = f"{digits(each.low_us)} to {digits(each.high_us)}"
            error = "" if each.error is None else f"{each.error:.2g}"
            mark = "shipped" if form is shipped else ""
            rows.append(
                [form.label, digits(each.time_us), interval, digits(each.busy_us), error, mark]
            )
    print_table(*filled_columns(headers, rows), headers[1:5])


def _verdict(timed: Times, form: Form) -> Facts:
    if form is EAGER:
        return [("Applied", "Nothing was faster than eager, so the model is left as it is.")]
    ours, rival = timed[form.name], best_of_torch(timed)
    us, eager_us, rival_us = (timed[each.name].time_us or 0 for each in (form, EAGER, rival))
    said = f"{digits(us)} µs, {times(eager_us / us)} as fast as eager."
    if rival is not EAGER and wins(timed, form, rival):
        said += f" That is {times(rival_us / us)} as fast as {rival.label}."
    elif rival is not EAGER and wins(timed, rival, form):
        said += f" Plain {rival.label} is faster."
    elif rival is not EAGER and not form.has_kernels:
        said += f" No kernel adds to what {rival.label} gains, so that is what is shipped."
    if PLAIN.name not in timed and form.has_kernels and not wins(timed, form, rival):
        said += " The kernels are shipped because you named one."
    if ours.error is None:
        outputs = "Not compared as a whole, since random numbers or rounding alone move them far."
    else:
        outputs = f"Right, at a relative L2 error of {ours.error:.2g} from eager's."
    masks = [("Masks", without_masks(ours.causal_masks))] if ours.causal_masks else []
    return [("Applied", said), *masks, ("Outputs", outputs)]


def _prediction(ranking: LoggedRanking, form: Form) -> Facts:
    us, predicted_us = ranking.applied_us, ranking.predicted_us
    if not (form.has_kernels and us and predicted_us):
        return []
    off = f"The measured time is {us / predicted_us - 1:+.0%} from it."
    return [("Predicted", f"{digits(predicted_us)} µs. {off}")]


def _reasons(timed: Times) -> Facts:
    facts = [
        ("No time", f"{form.label}: {each.reason}")
        for form in FORMS
        if (each := timed.get(form.name)) and each.reason
    ]
    for use in timed[KERNELS.name].uses if KERNELS.name in timed else ():
        facts += [("Not used", f"{use.region}: {why}.") for why in (*use.faults, *use.left_alone)]
    return facts
