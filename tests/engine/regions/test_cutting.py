"""How a model is cut, and that its regions add up to it."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from harness.core.request import Incumbents
from harness.engine.graph.codegen.function import function_text, is_blank
from harness.engine.graph.codegen.text import spelled
from harness.engine.graph.steps import View
from harness.engine.internals import tree_map_only
from harness.engine.regions.parts import parts_of
from harness.engine.regions.sharing import Budget
from harness.engine.regions.watching import Watched
from harness.engine.tensors import tensors_in
from harness.engine.trials.survey import cut_model, naming_the_line
from harness.system.errors import BadInput
from tests.engine.graph.counts import count_work
from tests.kit import spec_of


class Layer(nn.Module):
    def __init__(self, window=None):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)
        self.register_buffer("seen", torch.ones(16, 16).tril().triu(-(window or 16)).bool())

    def forward(self, x):
        q, k, v = (
            e.unflatten(-1, (4, 8)).transpose(1, 2) for e in self.qkv(self.norm(x)).chunk(3, -1)
        )
        weights = (q @ k.mT / 3).masked_fill(~self.seen, -torch.inf).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(x)))


class Of(nn.Module):
    """A function, and the modules that it calls."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def forward(model, *inputs):
    return model(*inputs)


def training(model, x):
    with torch.enable_grad():
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


def residual(convolution, norm, x):
    y = norm(convolution(x))
    y += x
    return F.max_pool2d(y.relu_(), 2)


def cached(linear, x, cache):
    cache[:, 3] = linear(x)
    return {"sum": (cache * torch.tensor([1.0, 2.0] * 4)).sum(1), "same": x}


def routed(gate, *rest):
    *experts, x = rest
    out, chosen = torch.zeros_like(x), gate(x).argmax(-1)
    for number, expert in enumerate(experts):
        [rows] = torch.where(chosen == number)
        out.index_add_(0, rows, expert(x[rows]))
    return out


class Gated(nn.Module):
    """A Llama's layer without its attention."""

    def __init__(self):
        super().__init__()
        self.out, self.norm = nn.Linear(32, 32, bias=False), nn.RMSNorm(32, 1e-5)
        self.gate, self.up = nn.Linear(32, 64, bias=False), nn.Linear(32, 64, bias=False)
        self.down = nn.Linear(64, 32, bias=False)

    def forward(self, x):
        x = x + self.out(x)
        y = self.norm(x)
        return x * self.down(F.silu(self.gate(y)) * self.up(y))


def gated():
    return nn.Sequential(Gated(), Gated()), torch.randn(2, 16, 32)


def layers(*windows):
    return nn.Sequential(*map(Layer, windows)), torch.randn(2, 16, 32)


def image():
    model = Of(residual, nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)).eval()
    return model, torch.randn(2, 8, 6, 6).to(memory_format=torch.channels_last)


def encoder():
    return nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True), torch.randn(2, 16, 32)


MODELS = {
    "layers": (forward, lambda: layers(None, None, 4)),
    "training": (training, lambda: layers(None, None)),
    "gated": (forward, gated),
    "gated training": (training, gated),
    "image": (forward, image),
    "encoder": (training, encoder),
    "cache": (
        forward,
        lambda: (Of(cached, nn.Linear(8, 8)), torch.randn(2, 8), torch.randn(2, 5, 8)),
    ),
    "recurrent": (forward, lambda: (nn.GRU(8, 8), torch.randn(5, 2, 8))),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def cut(inputs, reference=forward):
    return cut_model(reference, inputs, spec_of(), has_tf32=False)


def loaded(text):
    exec(text, names := {})
    return names


def regions_of(found):
    return {each.region.name: (each.region, loaded(each.text)) for each in found.regions}


def inputs_of(file, device="cpu"):
    return file["make_inputs"](dtype=None, device=torch.device(device), **file["SHAPE"])


def in_turn(recorded, given, reference=forward, is_kept=lambda part: not part.is_split):
    """Cuts a model on some inputs, and returns what its parts in turn give for others."""
    watched = Watched(reference, recorded, False)
    graph, names = watched.graph, {}
    scope = {"torch": torch, "aten": torch.ops.aten, "F": F}

    def keep(value, tensor):
        scope[names.setdefault(value, f"v{len(names)}")] = tensor

    def tensor_of(view):
        return eval(spelled(graph, view.value, names.get), scope)

    for each in (*graph.tensors.items(), *zip(graph.inputs, tensors_in(given), strict=True)):
        keep(*each)
    for part in filter(is_kept, parts_of(watched, both_cuts=True)):
        source, outputs = part.source, part.outputs
        if graph.has_backward:  # a pattern does not return what torch saves of it
            steps = [e for e in part.span.steps if any(view.elements for view in e.writes)]
            saved = (v for e in steps for v in e.writes if not is_blank(graph, v.value))
            outputs = list(dict.fromkeys([*outputs, *(view.value for view in saved)]))
            source = function_text(graph, (), steps, [e.value for e in part.inputs], outputs)[0]
        exec(source, scope)
        blank = [torch.empty(0)] * part.takes_blank
        results = tensors_in(scope["reference"](*map(tensor_of, part.inputs), *blank))
        for each in zip(outputs, results, strict=True):
            keep(*each)
    return tree_map_only(View, tensor_of, graph.answer)


def test_identical_layers_are_one_region_each_and_another_mask_makes_another():
    found = {
        e.region.name: (e.region.calls, e.region.modules)
        for e in cut(layers(None, None, 4)).regions
    }
    assert found == {
        "norm_1": (1, "0.norm"),
        "product_1": (3, "*.qkv"),
        "attention_1": (2, "*"),
        "product_2": (3, "*.out"),
        "product_3": (3, "*.up"),
        "product_4": (2, "*.down"),
        "add_norm_1": (2, "*.norm"),
        "attention_2": (1, "2"),
        "product_5": (1, "2.down"),  # the last sum is its epilogue
    }


def test_a_pattern_is_one_region_even_with_a_product_among_its_operators():
    found = {e.region.name: e.region.calls for e in cut(gated()).regions}
    assert found == {"product_1": 2, "add_norm_1": 2, "product_2": 4, "swiglu_1": 2, "product_3": 2}


def test_a_pattern_is_not_gathered_past_a_step_that_needs_its_first_result():
    def early(linear, x):
        activated = F.silu(x)
        return activated * linear(activated)

    model, x = Of(early, nn.Linear(8, 8)), torch.randn(4, 8)
    found = cut((model, x))
    assert "swiglu_1" not in regions_of(found)
    assert torch.equal(in_turn((model, x), (model, x)), model(x))


def test_a_timed_ranking_has_both_cuts_of_a_pattern_beside_a_product():
    spec = spec_of()
    request = dataclasses.replace(spec.request, incumbent=Incumbents("all", ("eager", "compile")))
    found = cut_model(
        forward, gated(), dataclasses.replace(spec, request=request), False, is_timed=True
    )
    assert {each.region.contest for each in found.regions} == {"", "add_norm_1", "swiglu_1"}


@pytest.mark.parametrize("split", [(), ("swiglu",), ("add_norm",), ("swiglu", "add_norm")])
def test_either_of_two_cuts_gives_the_model(split):
    def is_kept(part):
        kind = part.contest and ("swiglu" if "silu" in part.contest[0] else "add_norm")
        return part.is_split == (kind in split)

    model, x = gated()
    assert torch.equal(in_turn(gated(), (model, x), is_kept=is_kept), model(x))


def test_in_a_training_step_a_pattern_returns_only_what_the_forward_pass_reads():
    found = regions_of(cut(gated(), training))
    for name, count in (("swiglu_1", 1), ("add_norm_1", 2)):
        file = found[name][1]
        assert len(tensors_in(file["reference"](*inputs_of(file)))) == count


def test_a_convolution_takes_its_batch_norm_and_what_is_done_in_place():
    parts = parts_of(Watched(forward, image(), False))
    assert [part.span.kind for part in parts] == ["convolution", "max_pool2d"]
    assert [step.name for step in parts[0].span.steps][-2:] == ["add", "relu"]


@pytest.mark.parametrize("name", MODELS)
def test_each_operator_is_in_exactly_one_region(name):
    reference, make = MODELS[name]
    watched = Watched(reference, make(), False)
    steps = [step for part in parts_of(watched) for step in part.span.steps]
    assert sorted(steps, key=lambda step: step.index) == watched.graph.steps


@pytest.mark.parametrize("name", MODELS)
def test_the_regions_in_turn_are_the_model_on_other_weights_and_inputs(name):
    reference, make = MODELS[name]
    model, *inputs = make()
    copies = [each.clone() for each in inputs]
    found = in_turn(make(), (model, *copies), reference)
    torch.testing.assert_close(found, reference(model, *inputs))
    torch.testing.assert_close(copies, inputs)


@pytest.mark.parametrize(("reference", "inputs"), [(forward, image), (training, image)])
def test_the_regions_flops_are_those_that_torch_counts(reference, inputs):
    with FlopCounterMode(display=False) as counter:
        reference(*inputs())
    flops = 0
    for region, file in regions_of(cut(inputs(), reference)).values():
        work = count_work(file["reference"], inputs_of(file, "meta"), False).work
        flops += region.calls * sum(work.matrix_flops.values())
    assert flops == counter.get_total_flops() > 0


def test_a_fused_attentions_gradient_has_five_products_on_the_pairs_that_are_seen():
    def attention(linear, x):
        return F.scaled_dot_product_attention(linear(x), x, x, is_causal=True)

    found = regions_of(cut((Of(attention, nn.Linear(8, 8)), torch.randn(1, 2, 16, 8)), training))
    region, file = found["attention_2"]
    work = count_work(file["reference"], inputs_of(file, "meta"), False).work
    assert region.modules == "(model) (backward)"
    assert work.matrix_flops == {"fp32": 5 * 2 * 8 * 2 * (16 * 17 // 2)}


def test_a_region_keeps_its_strides_its_mask_and_its_indices():
    model, x = layers(4)
    given = inputs_of(regions_of(cut((model, x)))["attention_1"][1])
    assert any(torch.equal(each, model[0].seen) for each in given if each.dtype == torch.bool)
    assert inputs_of(regions_of(cut(image()))["convolution_1"][1])[0].stride() == (288, 1, 48, 8)
    ids = torch.tensor([[7, 7, 2]])
    assert torch.equal(
        inputs_of(regions_of(cut((nn.Embedding(9, 4), ids)))["embedding_1"][1])[1], ids
    )


def test_weights_that_start_as_zeros_or_ones_vary_and_a_variance_stays_positive():
    _, *vectors = (
        e for e in inputs_of(regions_of(cut(image()))["convolution_1"][1]) if e.dim() == 1
    )
    assert all(each.std() > 0 for each in vectors)
    assert vectors[-1].min() > 0


def test_a_loop_over_experts_is_one_region():
    found = cut(
        (Of(routed, nn.Linear(8, 3), *(nn.Linear(8, 8) for _ in range(3))), torch.randn(64, 8))
    )
    file = regions_of(found)["experts_1"][1]
    assert file["reference"](*inputs_of(file)).shape == (64, 8)


def test_attention_under_autocast_is_written_in_the_precision_that_it_ran_in():
    def mixed(linear, x):
        with torch.autocast("cpu", torch.bfloat16):
            return F.scaled_dot_product_attention(linear(x), x, x)

    model, x = Of(mixed, nn.Linear(8, 8)), torch.randn(1, 2, 4, 8)
    assert torch.equal(in_turn((model, x), (model, x)), model(x))


def test_a_model_over_its_budget_reuses_earlier_weights_and_has_the_same_regions():
    whole = layers(*[None] * 6)
    layer_bytes = sum(each.nbytes for each in whole[0][0].parameters())
    with (budget := Budget(2 * layer_bytes)).building():
        shared = layers(*[None] * 6)
    assert budget.is_exceeded
    assert sum(each.nbytes for each in shared[0].parameters()) == 2 * layer_bytes
    assert [e.region for e in cut(shared).regions] == [e.region for e in cut(whole).regions]
    found = cut_model(forward, shared, spec_of(), False, is_whole=False)
    assert not found.is_whole
    assert "no time of its own" in found.spec.warnings[0]


def test_a_model_that_fails_is_named_by_its_line():
    def broken(x):
        return x @ torch.ones(3, 3)

    with (
        pytest.raises(BadInput, match=r"test_cutting.py, line \d+ \(return x @"),
        naming_the_line(),
    ):
        cut((Of(broken), torch.randn(2, 4)))


def test_a_grouped_product_reads_only_the_weights_of_groups_that_have_rows():
    x, weights = torch.randn(16, 16).bfloat16(), torch.randn(8, 16, 16).bfloat16()
    ends = torch.tensor([0, 8, 8, 8, 16, 16, 16, 16], dtype=torch.int32)
    work = count_work(
        lambda *e: F.grouped_mm(e[0], e[1], offs=e[2]), (x, weights, ends), False
    ).work
    assert work.bytes == 2 * x.nbytes + weights.nbytes // 4 + ends.nbytes
