"""Where a kernel is put in, where it is not, and that the model stays in charge."""

import copy
import dataclasses
import inspect
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.engine.regions.test_cutting import MODELS, Of
from tests.engine.swapping.models import WIDTH, Block, Norm, Regions, blocks, rms, use_of

pytestmark = [pytest.mark.usefixtures("_without_inductor"), pytest.mark.slow]
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def x():
    return torch.randn(2, 8, WIDTH)


@pytest.fixture
def regions(tmp_path, x):
    return Regions(tmp_path, blocks(), x)


def pair(regions, model=None, **kernels):
    """Returns a model, and a copy of it with the kernels."""
    model = model or blocks()
    return model, regions.optimize(copy.deepcopy(model), **(kernels or {"norm_1": rms}))


@pytest.mark.parametrize("name", ["layers", "gated", "image"])
def test_each_region_is_found_as_often_as_it_was_ranked(name, tmp_path):
    model, *inputs = MODELS[name][1]()
    regions = Regions(tmp_path, model, *inputs)
    model, fast = pair(regions, model, **regions.references)
    close(fast(*inputs), model(*inputs))
    calls = {use.region: use.calls for use in fast.forward.uses()}
    assert sum(calls.values()) == sum(regions.calls.values())
    # Two attentions that differ only in their masks have one structure.
    assert all(calls[e] == n for e, n in regions.calls.items() if not e.startswith("attention"))


def test_other_sizes_get_the_kernel_too(regions):
    model, fast = pair(regions, norm_1=rms, product_2=lambda x, w: (x @ w.T).tanh()[None])
    sizes = [(3, 5), (4, 17), (1, 1), (3, 5)]
    for size in sizes:
        x = torch.randn(*size, WIDTH)
        close(fast(x), model(x))
    assert [use.calls for use in fast.forward.uses()] == [2 * len(sizes)] * 2


class Clamped(Norm):
    def forward(self, x):
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).clamp(max=50) + self.eps)
        return self.weight * normed


class Leaking(Norm):
    def forward(self, x):
        square = x.pow(2).mean(-1, keepdim=True)
        return self.weight * (x * torch.rsqrt(square + self.eps)) + square


class Disturbed(Norm):
    def forward(self, x):
        x = x.clone()
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        x.mul_(2)
        return self.weight * (x * scale)


@pytest.mark.parametrize(
    ("norm", "said"),
    [
        (lambda: Norm(eps=0.5), "add has 0.5 as its other, and the region has 1e-06"),
        (Clamped, "it has clamp where the region has mean"),
        (Leaking, "the model reads a tensor in it that the kernel does not give"),
        (Disturbed, "the nearest is at test_matching.py"),
    ],
)
def test_what_only_looks_like_the_region_is_left_alone_and_says_why(regions, x, norm, said):
    model = Block()
    model.norm = norm()
    model, fast = pair(regions, model)
    with pytest.warns(RuntimeWarning, match="no kernel was put into the model"):
        close(fast(x), model(x))
    assert said in fast.forward.report()
    assert not use_of(fast, "norm_1").calls


def test_a_products_kernel_is_not_put_on_weights_of_other_sizes(regions, x):
    other = nn.Sequential(Block(), nn.Linear(WIDTH, 7, bias=False))
    model, fast = pair(regions, other, product_1=regions.references["product_1"])
    close(fast(x), model(x))
    assert use_of(fast, "product_1").calls == 1


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a = base, nn.Linear(WIDTH, 2, bias=False)
        self.b = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


CHANGES = {
    "new weights": lambda model: model.load_state_dict(blocks().state_dict(), assign=True),
    "a hook": lambda model: model[0].norm.register_forward_hook(lambda _, __, y: y + 1),
    "a hook on the model": lambda model: model.register_forward_pre_hook(lambda _, x: x[0] * 2),
    "an adapter": lambda model: setattr(model[1], "up", Adapted(model[1].up)),
    "another epsilon": lambda model: setattr(model[0].norm, "eps", 0.3),
    "one more layer": lambda model: model.append(Block()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_after_its_first_call_is_followed(regions, x, change):
    model, fast = pair(regions, **regions.references)
    before = fast(x)
    for each in (model, fast):
        torch.manual_seed(1)
        CHANGES[change](each)
    close(fast(x), model(x))
    assert not torch.allclose(before, model(x))
    assert use_of(fast, "norm_1").calls > 2


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    note: str


class Keyed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.statistics, self.drop = Block(), nn.BatchNorm1d(8), nn.Dropout(0.5)

    def forward(self, hidden, *, scale=1.0):
        return Output(self.drop(self.statistics(self.block(hidden, scale=scale))), "kept")


def test_keywords_classes_modes_and_state_are_the_models(regions, x):
    model, fast = pair(regions, Keyed())
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    for is_training in (True, False, True):
        answers = []
        for each in (model, fast):
            torch.manual_seed(2)
            answers.append(each.train(is_training)(scale=3.0, hidden=x))
        assert type(answers[1]) is Output
        close(answers[1].hidden, answers[0].hidden)
    close(fast.state_dict(), model.state_dict())
    assert use_of(fast, "norm_1").calls == 3


@pytest.mark.parametrize("is_ranked_so", [False, True])
def test_under_autocast_a_region_matches_in_the_dtypes_that_were_ranked(tmp_path, x, is_ranked_so):
    with torch.autocast("cpu", torch.bfloat16, enabled=is_ranked_so, cache_enabled=False):
        regions = Regions(tmp_path, blocks(), x)
    model, fast = pair(regions, **regions.references)
    with torch.autocast("cpu", torch.bfloat16):
        close(fast(x), model(x))
    assert use_of(fast, "norm_1").calls
    assert bool(use_of(fast, "product_1").calls) == is_ranked_so


def test_autocast_within_the_model_is_followed(tmp_path, x):
    def mixed(first, second, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = first(x)
        return second(x.float())

    model = Of(mixed, Block(), Block())
    regions = Regions(tmp_path, model, x)
    model, fast = pair(regions, model, **regions.references)
    close(fast(x), model(x))
    assert {use.region: use.calls for use in fast.forward.uses()} == regions.calls


def test_a_graph_break_and_sizes_from_data_cost_no_match(regions, x):
    def broken(first, second, x):
        x = first(x)
        if x.sum() > -1e9:
            x = x[x[:, 0, 0].abs() >= 0]
        return second(x)

    model, fast = pair(regions, Of(broken, Block(), Block()))
    close(fast(x), model(x))
    assert use_of(fast, "norm_1").calls == 2


@pytest.mark.parametrize(("fill", "calls"), [(-1.0, 1), (-2.0, 0)])
@pytest.mark.filterwarnings("ignore:no kernel")
def test_a_constant_tensor_matches_by_its_value(tmp_path, x, fill, calls):
    def filled(fill):
        return Of(
            lambda linear, x: torch.where(x > 0, x, fill) + torch.ones_like(x), nn.Linear(1, 1)
        )

    regions = Regions(tmp_path, filled(-1.0), x)
    model, fast = pair(regions, filled(fill), **regions.references)
    close(fast(x), model(x))
    assert [use.calls for use in fast.forward.uses()] == [calls]


def test_a_product_of_rows_that_are_not_contiguous_is_served(tmp_path, x):
    model = Of(lambda linear, x: linear(x.transpose(0, 1)), nn.Linear(WIDTH, 8, bias=False))
    regions = Regions(tmp_path, model, x)
    model, fast = pair(regions, model, **regions.references)
    close(fast(x), model(x))
    assert all(use.calls for use in fast.forward.uses()), fast.forward.report()


def test_inference_mode_is_served(regions, x):
    model, fast = pair(regions)
    with torch.inference_mode():
        close(fast(x.clone()), model(x))
    assert use_of(fast, "norm_1").calls == 2


def test_a_copy_keeps_the_kernels_on_its_own_weights_and_a_saved_model_is_plain(regions, x):
    model, fast = pair(regions)
    other = copy.deepcopy(fast)
    other[0].norm.weight.zero_()
    close(fast(x), model(x))
    assert not other(x).any()
    assert use_of(other, "norm_1").calls == 4
    torch.save(fast, saved := io.BytesIO())
    assert b"harness.engine" not in saved.getvalue()
    close(torch.load(io.BytesIO(saved.getvalue()), weights_only=False)(x), model(x))


def test_a_model_that_is_optimized_twice_or_compiled_again_is_right(regions, x):
    model, fast = pair(regions)
    close(regions.optimize(fast, norm_1=rms)(x), model(x))
    assert use_of(fast, "norm_1").calls == 2
    close(torch.compile(fast, backend="eager")(x), model(x))


def test_a_region_that_writes_to_its_input_keeps_its_own_code(tmp_path, x):
    def writing(linear, x):
        return linear(F.relu(x.mul_(2)))

    model = Of(writing, nn.Linear(WIDTH, WIDTH))
    regions = Regions(tmp_path, model, x.clone())
    model, fast = pair(regions, model, **regions.references)
    close(fast(mine := x.clone()), model(x))
    close(mine, x)
    assert "writes to a tensor that it is given" in fast.forward.report()
