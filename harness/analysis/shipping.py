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

Times = Mapping[str, ModelTime]
_AS_GRAPH = {KERNELS: KERNELS_GRAPH, PLAIN: PLAIN_GRAPH}
_BUSY_SHARE = 0.95  # a model that keeps the GPU busier has nothing to gain from CUDA graphs


def next_form(times: Times, kernels: Mapping[str, object], is_gpu: bool) -> Form | None:
    """Returns the next form whose time is needed.

    Those with CUDA graphs come last, since a capture that fails can spoil the process.
    """
    has_kernels = any(each not in LEFT_TO_INDUCTOR for each in kernels.values())
    ours = [KERNELS] if has_kernels else []
    ours += [] if any(map(is_named, kernels.values())) else [PLAIN]
    wanted = [COMPILED, *ours]
    if is_gpu and all(each.name in times for each in wanted):
        wanted.append(COMPILED_GRAPH)
        wanted += [_AS_GRAPH[each] for each in ours if _may_gain_as_a_graph(times, each)]
    return next((each for each in wanted if each.name not in times), None)


def shipped(times: Times, kernels: Mapping[str, object]) -> Form:
    """Returns the form to ship: compiled without kernels, unless another is faster beyond noise.

    A kernel that the user named is shipped even where it is slower.
    """
    ours, plain = (_AS_GRAPH[e] if wins(times, _AS_GRAPH[e], e) else e for e in (KERNELS, PLAIN))
    if any(map(is_named, kernels.values())):
        return ours
    best = ours if _has_run(times, ours) and wins(times, ours, plain) else plain
    return EAGER if wins(times, EAGER, best) else best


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
    """Predicts a form's time from that without kernels, and from what each gains in its region.

    It goes by proportion, since regions that are timed alone and rested read under their share.
    """
    bases = (PLAIN_GRAPH, COMPILED_GRAPH) if form.is_graph else (PLAIN, COMPILED)
    base = next((e for e in bases if _has_run(times, e)), EAGER) if form.has_kernels else form
    base_us = times[base.name].time_us
    used = {each.region for each in times[form.name].uses if each.places}
    if not all(each.time_us for each in choices if each.region in used):
        return None  # a function of the caller's has no run of its own
    before = sum(each.calls * each.left_us for each in choices)
    gain = sum(e.calls * (e.left_us - e.time_us) for e in choices if e.region in used)
    return base_us * (1 - gain / before) if base_us and before else base_us


def _has_run(times: Times, form: Form) -> bool:
    """Says whether a form has a time and, if it has kernels, any of them in place."""
    time = times.get(form.name)
    return bool(
        time and time.time_us and (not form.has_kernels or any(e.places for e in time.uses))
    )


def _may_gain_as_a_graph(times: Times, form: Form) -> bool:
    if not _has_run(times, form):
        return False
    busy_us, time_us = times[form.name].busy_us, times[form.name].time_us
    waits = bool(busy_us and time_us and busy_us < _BUSY_SHARE * time_us)
    return waits or wins(times, COMPILED_GRAPH, COMPILED)
