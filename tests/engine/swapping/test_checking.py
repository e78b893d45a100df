"""A kernel is right, or it is not used."""

import copy
import warnings

import pytest
import torch
from torch import nn

from tests.engine.regions.test_cutting import layers
from tests.engine.swapping.models import WIDTH, Regions, blocks, rms, use_of

pytestmark = pytest.mark.slow
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def optimized(folder, kernel):
    model = blocks()
    regions = Regions(folder, model, torch.randn(2, 8, WIDTH))
    return model, regions.optimize(copy.deepcopy(model), norm_1=kernel)


def only_eight_rows(x, weight):
    result = torch.zeros_like(x)
    result[:, :8] = rms(x[:, :8], weight)
    return result


def fails(x, weight):
    return rms(x.view(2, 8, WIDTH), weight)


def scribbles(x, weight):
    result = rms(x, weight)
    if x.shape[1] != 8:
        x.zero_()
    return result


def narrows(x, weight):
    return rms(x, weight).to(x.dtype if x.shape[1] == 8 else torch.bfloat16)


@pytest.mark.usefixtures("_without_inductor")
@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (only_eight_rows, "its result has 0 at"),
        (fails, "it failed (RuntimeError"),
        (scribbles, "it writes to its inputs"),
        (narrows, "its result is torch.bfloat16"),
    ],
)
def test_a_kernel_for_one_size_gives_way_at_others_with_one_warning(tmp_path, kernel, said):
    model, fast = optimized(tmp_path, kernel)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for rows in (8, 12, 20, 12, 8):
            x = torch.randn(2, rows, WIDTH)
            close(fast(x), model(x))
    [warning] = (str(each.message) for each in warned if each.category is RuntimeWarning)
    assert "norm_1: at [2, 12, 32]" in warning
    assert said in warning
    assert (use_of(fast, "norm_1").calls, len(use_of(fast, "norm_1").faults)) == (4, 2)


@pytest.mark.usefixtures("_without_inductor")
def test_zeros_prove_nothing_so_the_next_call_is_checked_too(tmp_path):
    model, fast = optimized(tmp_path, lambda x, weight: 2 * rms(x, weight))
    x = torch.randn(2, 8, WIDTH)
    fast(torch.zeros_like(x))
    with pytest.warns(RuntimeWarning, match="gives way"):
        close(fast(x), model(x))


@pytest.mark.usefixtures("_without_inductor")
def test_a_kernel_that_takes_its_input_to_be_contiguous_is_checked_on_other_strides(tmp_path):
    def flat(x, weight):
        return rms(x.as_strided(x.shape, (x.shape[1] * WIDTH, WIDTH, 1)), weight)

    model, fast = optimized(tmp_path, flat)
    x = torch.randn(2, 8, 2 * WIDTH)[..., :WIDTH]
    close(fast(x.contiguous()), model(x))
    with pytest.warns(RuntimeWarning, match="gives way"):
        close(fast(x), model(x))


@pytest.mark.usefixtures("_without_inductor")
def test_a_kernel_that_takes_one_mask_for_granted_is_checked_in_each_layer(tmp_path):
    regions = Regions(tmp_path, *layers(None))
    reference, (model, x) = regions.references["attention_1"], layers(None, 4)
    fast = regions.optimize(
        copy.deepcopy(model), attention_1=lambda qkv, mask: reference(qkv, model[0].seen)
    )
    with pytest.warns(RuntimeWarning, match="gives way"):
        close(fast(x), model(x))
    assert use_of(fast, "attention_1").calls == 1


KEPT = torch.empty(2, 8, WIDTH)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, weight: rms(x, weight).mT.contiguous().mT,
        lambda x, weight: KEPT.copy_(rms(x, weight)),
        lambda x, weight: torch.cat([x.new_zeros(1), rms(x, weight).flatten()])[1:].view_as(x),
    ],
    ids=["other strides", "a buffer that it keeps", "an offset"],
)
def test_results_are_given_to_inductor_as_new_memory_in_the_models_layout(tmp_path, kernel):
    model = blocks()
    regions = Regions(tmp_path, model, x := torch.randn(2, 8, WIDTH))
    norm, fast = model[0].norm, regions.optimize(copy.deepcopy(model[0].norm), norm_1=kernel)
    results = [fast(x), fast(2 - x)]
    close(results, [norm(x), norm(2 - x)], check_stride=True)
    assert use_of(fast, "norm_1").calls == 2


def test_a_kernel_gets_the_strides_that_the_model_has_whatever_inductor_prefers(tmp_path):
    parts = (nn.Conv2d(16, 16, 3), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3))
    model, x, seen = nn.Sequential(*parts), torch.randn(2, 16, 12, 12), set()
    regions, expected = Regions(tmp_path, model, x), model(x)

    def pool(x):
        seen.add(x.stride())
        return nn.functional.max_pool2d(x, 2)

    close(regions.optimize(model, max_pool2d_1=pool)(x), expected)
    assert seen == {(1600, 100, 10, 1)}
    assert use_of(model, "max_pool2d_1").calls == 1


def test_a_kernel_that_cannot_be_built_gives_way(tmp_path):
    with pytest.warns(RuntimeWarning, match="could not be built"):
        _, fast = optimized(tmp_path, "kernels/norm_1/gone.py")
    assert "gone.py" in fast.forward.report()
