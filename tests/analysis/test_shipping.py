"""Which forms of a model are timed, and which is shipped."""

import pytest

from harness.analysis.regions import Choice
from harness.analysis.shipping import next_form, predicted_us, shipped
from harness.core.regions import KERNELS, KernelUse, ModelTime

LIBRARY, NAMED, NONE = ({"norm_1": each} for each in ("liger", "kernels/norm_1/k.py", "compile"))


def timed(name, us, spread=0.001, places=1):
    use = KernelUse("norm_1", "liger", {"model.py:1": places} if places else {}, 1, 0, (), ())
    if us is None:
        return ModelTime(name, reason="it failed")
    low_us, high_us = us * (1 - spread), us * (1 + spread)
    return ModelTime(name, us, us, low_us=low_us, high_us=high_us, uses=(use,))


def tried(chosen, is_gpu, spread=0.001, places=1, **times_us):
    """Returns the forms that are timed, in order, and the one that is shipped."""
    times = {"eager": timed("eager", times_us["eager"])}
    while form := next_form(times, chosen, is_gpu):
        times[form.name] = timed(form.name, times_us[form.name], spread, places)
    assert list(times) == list(times_us)
    return shipped(times, chosen).name


@pytest.mark.parametrize(
    ("kernels", "times_us", "form"),
    [
        (LIBRARY, {"compiled": 80, "kernels": 70, "plain": 80}, "kernels"),
        (LIBRARY, {"compiled": 80, "kernels": 79.9, "plain": 80}, "plain"),
        (LIBRARY, {"compiled": 80, "kernels": None, "plain": 80}, "plain"),
        (LIBRARY, {"compiled": 120, "kernels": 110, "plain": 120}, "eager"),
        (LIBRARY, {"compiled": None, "kernels": None, "plain": None}, "eager"),
        (LIBRARY, {"compiled": 80, "kernels": 70, "plain": 60}, "plain"),
        (NONE, {"compiled": 120, "plain": 80}, "plain"),
        (NAMED, {"compiled": 80, "kernels": 150}, "kernels"),
        (NONE, {"compiled": 80, "plain": 80}, "plain"),
        (NONE, {"compiled": 99, "plain": 130}, "eager"),
    ],
)
def test_kernels_are_shipped_only_if_they_win_or_were_named(kernels, times_us, form):
    assert tried(kernels, False, eager=100, **times_us) == form


@pytest.mark.parametrize("doubt", [{"spread": 0.1}, {"places": 0}])
def test_a_gain_within_the_noise_or_with_no_kernel_in_place_is_no_gain(doubt):
    assert tried(LIBRARY, False, **doubt, eager=100, compiled=80, kernels=70, plain=80) == "plain"


@pytest.mark.parametrize(
    ("times_us", "form"),
    [
        ({"compiled_graph": 80}, "kernels"),
        ({"compiled_graph": 50, "kernels_graph": 40, "plain_graph": 51}, "kernels_graph"),
        ({"compiled_graph": 50, "kernels_graph": 60, "plain_graph": 51}, "plain_graph"),
        ({"compiled_graph": 50, "kernels_graph": None, "plain_graph": None}, "kernels"),
    ],
)
def test_cuda_graphs_are_tried_where_they_can_help(times_us, form):
    assert tried(LIBRARY, True, eager=100, compiled=80, kernels=70, plain=80, **times_us) == form


@pytest.mark.parametrize(("places", "expected_us"), [(1, 720), (0, 800)])
def test_a_prediction_takes_the_gains_of_the_kernels_in_place_off_compiles_time(
    places, expected_us
):
    times = {"compiled": timed("compiled", 800), "kernels": timed("kernels", 1, places=places)}
    choices = [Choice("norm_1", 10, "liger", 50, 10, 20), Choice("mm", 4, "eager", 200, 200, 200)]
    assert predicted_us(times, KERNELS, choices) == pytest.approx(expected_us)
