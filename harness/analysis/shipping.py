"""Decides which forms of a model to time, and which of them to ship."""

from collections.abc import Mapping, Sequence

from harness.analysis.regions import Choice, beats
from harness.core.regions import (
    COMPILED,
    COMPILED_GRAPH,
    EAGER,
    KERNELS,
    KERNELS_GRAPH,
    LEFT_TO_INDUCTOR,
    PLAIN,
    PLAIN_GRAPH,
    Form,
    ModelTime,
    is_named,
)
from harness.core.verdict import BUSY_SHARE

Times = Mapping[str, ModelTime]


def next_form(times: Times, kernels: Mapping[str, object], is_gpu: bool) -> Form | None:
    """Returns the next form whose time is needed. Those with CUDA graphs come late, since a
    capture that fails can spoil the process.
    """
    has_kernels = any(each not in LEFT_TO_INDUCTOR for each in kernels.values())
    wanted = [COMPILED, *([KERNELS] if has_kernels else []), *([COMPILED_GRAPH] if is_gpu else [])]
    ours = times.get(KERNELS.name)
    if is_gpu and ours and _has_run(ours):
        waits = bool(ours.busy_us and ours.time_us and ours.busy_us < BUSY_SHARE * ours.time_us)
        wanted += [KERNELS_GRAPH] if waits or wins(times, COMPILED_GRAPH, COMPILED) else []
    return next((e for e in (*wanted, shipped(times, kernels)) if e.name not in times), None)


def shipped(times: Times, kernels: Mapping[str, object]) -> Form:
    """Returns the form to ship. It may have no time yet.

    That is plain torch.compile, unless another is faster beyond the noise. A kernel that the user
    named is shipped even where it is slower.
    """
    ours = KERNELS_GRAPH if wins(times, KERNELS_GRAPH, KERNELS) else KERNELS
    rival = best_of_torch(times)
    if any(map(is_named, kernels.values())):
        return ours
    if rival is EAGER:
        plain = EAGER
    elif rival is COMPILED_GRAPH and (
        PLAIN_GRAPH.name not in times or wins(times, PLAIN_GRAPH, COMPILED)
    ):
        plain = PLAIN_GRAPH
    else:
        plain, rival = PLAIN, COMPILED
    # A package copies the results of a CUDA graph, so it may not reach torch's own time.
    to_beat = plain if plain.name in times else rival
    if ours.name in times and _has_run(times[ours.name]) and wins(times, ours, to_beat):
        return ours
    return EAGER if plain.name in times and wins(times, EAGER, plain) else plain


def best_of_torch(times: Times) -> Form:
    """Returns the fastest form that a user has without the harness."""
    best = COMPILED_GRAPH if wins(times, COMPILED_GRAPH, COMPILED) else COMPILED
    return EAGER if wins(times, EAGER, best) else best


def wins(times: Times, form: Form, other: Form) -> bool:
    """Says whether a form is faster beyond the noise, or has a time where the other has none."""
    one, two = times.get(form.name), times.get(other.name)
    if not (one and one.time_us and two and two.time_us):
        return bool(one and one.time_us)
    are_apart = (one.high_us or one.time_us) < (two.low_us or two.time_us)
    return are_apart and beats(one.time_us, two.time_us)


def predicted_us(times: Times, form: Form, choices: Sequence[Choice]) -> float | None:
    """Predicts a form's time from torch.compile's, and from what each kernel gains in its region.

    It goes by proportion, since regions that are timed alone and rested read under their share.
    """
    base = EAGER if form is EAGER else COMPILED_GRAPH if form.is_graph else COMPILED
    base_us = times[base.name].time_us if base.name in times else None
    used = {each.region for each in times[form.name].uses if each.places}
    before = sum(each.calls * each.left_us for each in choices)
    gain = sum(e.calls * (e.left_us - e.time_us) for e in choices if e.region in used)
    return base_us * (1 - gain / before) if base_us and before else base_us


def _has_run(time: ModelTime) -> bool:
    return bool(time.time_us) and any(each.places for each in time.uses)
