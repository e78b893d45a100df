"""The regions of what people really run: optimisers, generation, and kernels of their own."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import harness
from harness.engine.regions import optimisers
from harness.engine.regions.watching import Watched
from tests.engine.test_live_state import surveyed
from tests.kit import mlflow_client

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def regions_of(function, *inputs, **kwargs):
    return {each.region.name: each for each in surveyed(function, *inputs, **kwargs).regions}


def task_of(file):
    task = {}
    exec(file.text, task)
    return task, task["make_inputs"](dtype=None, device="cpu", **task["SHAPE"])


def training(make_optimiser, device="cpu", with_closure=False):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32)).to(device)
    optimiser = make_optimiser(model.parameters())

    def loss_of(x):
        optimiser.zero_grad()
        (loss := model(x).square().sum()).backward()
        return loss

    def step(x):
        if with_closure:
            return optimiser.step(lambda: loss_of(x))
        loss_of(x)
        return optimiser.step()

    return step, torch.randn(4, 16, device=device)


WEIGHTS = 16 * 32 + 32 + 32 * 32 + 32


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize(
    ("make", "states", "forms"),
    [
        (torch.optim.AdamW, 2, {"foreach", "fused"}),
        (
            lambda weights: torch.optim.Adam(weights, amsgrad=True, fused=True),
            3,
            {"foreach", "fused"},
        ),
        (lambda weights: torch.optim.SGD(weights, momentum=0.9), 1, {"foreach", "fused"}),
        (lambda weights: torch.optim.RMSprop(weights, centered=True), 2, {"foreach"}),
    ],
)
def test_an_optimiser_is_one_region_whose_forms_agree(make, states, forms, with_closure):
    regions = regions_of(*training(make, with_closure=with_closure))
    assert [name for name in regions if "optimiser" in name] == ["optimiser"]
    assert sum(each.region.calls for name, each in regions.items() if "product" in name) == 5
    task, inputs = task_of(regions["optimiser"])
    # Weights and states are read and written, and gradients are read.
    assert task["work"](dtype=None)["bytes"] == 4 * WEIGHTS * (2 * (1 + states) + 1)
    expected = task["reference"](*copy.deepcopy(inputs))
    assert not torch.equal(expected[0], inputs[0])
    assert task["_LIBRARY_FORMS"].keys() == forms
    for form in task["_LIBRARY_FORMS"].values():
        torch.testing.assert_close(form(*copy.deepcopy(inputs)), expected)


def test_a_large_optimiser_is_measured_in_even_shares(monkeypatch):
    monkeypatch.setattr(optimisers, "_MOST_BYTES", 4 * WEIGHTS)
    file = regions_of(*training(torch.optim.AdamW))["optimiser"]
    assert file.region.calls == 4
    assert 4 * task_of(file)[0]["work"](dtype=None)["bytes"] == 4 * WEIGHTS * 7


def test_an_optimiser_of_ones_own_is_its_operators():
    class Signs(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.sub_(weight.grad.sign(), alpha=0.25)

    file = regions_of(*training(lambda weights: Signs(weights, {})))["optimiser"]
    assert (file.region.modules, file.text.count("aten.sign(")) == ("Signs", 4)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_an_optimisers_forms_are_timed_as_incumbents(cli, device):
    step, x = training(torch.optim.AdamW, device)
    frame = harness.rank(step, x, incumbent=["eager", "library"], timer={"max_s": 0.01})
    row = frame.set_index("region").loc["optimiser"]
    assert min(row["library.foreach.time_us"], row["library.fused.time_us"]) > 0
    assert set(frame.status) == {"ok"}


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(32, 8), nn.Linear(8, 32, bias=False)

    def forward(self, tokens, cache):
        new = self.table(tokens)[:, None]
        cache = torch.cat([cache, new], 2)
        return self.head(nn.functional.scaled_dot_product_attention(new, cache, cache))[:, 0], cache


def generating(steps, has_cache=True):
    model = Decoder()

    def generate(tokens):
        given, cache = tokens, (empty := torch.zeros(2, 1, 0, 8))
        for _ in range(steps + 1):
            scores, cache = model(given, cache if has_cache else empty)
            tokens = torch.cat([tokens, scores[:, -1].softmax(-1).multinomial(1)], 1)
            given = tokens[:, -1:] if has_cache else tokens
        return tokens

    return generate, torch.randint(32, (2, 10))


@pytest.mark.parametrize("has_cache", [True, False])
@pytest.mark.parametrize("steps", [1, 5, 41])
def test_steps_of_decoding_share_the_row_of_their_middle_length(steps, has_cache):
    files = [e for name, e in regions_of(*generating(steps, has_cache)).items() if "atten" in name]
    assert [(e.region.phase, e.region.calls) for e in files] == [("prefill", 1), ("decode", steps)]
    lengths = [max(each.shape[-2] for each in task_of(file)[1]) for file in files]
    assert lengths == [10, 10 + (steps + 1) // 2]


def test_the_recorded_steps_of_a_generation_stand_for_all_of_its_operators():
    generate, tokens = generating(30)
    few, every = (Watched(generate, (tokens,), False, may_skip) for may_skip in (True, False))
    assert len(few.graph.steps) < len(every.graph.steps) / 5
    assert sum(map(few.calls_of, few.graph.steps)) == len(every.graph.steps)


def test_a_generation_that_ends_at_random_is_recorded_whole():
    model, counts = Decoder(), iter([4, 5, 6, 7])

    def generate(tokens):
        for _ in range(next(counts)):
            model(tokens, torch.zeros(2, 1, 3, 8))

    assert regions_of(generate, torch.randint(32, (2, 1)))["attention_1"].region.calls == 7


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}])
def test_generate_has_as_many_rows_for_few_tokens_as_for_many(options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 64, (2, 6))
    few, many = (
        regions_of(model.generate, tokens, max_new_tokens=n, min_new_tokens=n, **options)
        for n in (6, 20)
    )
    heads = [(e.region.phase, e.region.calls) for e in many.values() if "lm_" in e.region.modules]
    assert (len(few), heads) == (len(many), [("prefill", 1), ("decode", 19)])


OWN = """
import torch, triton, triton.language as tl
from torch import nn

@triton.jit
def doubled(source, target, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(target + at, 2 * tl.load(source + at))

@torch.library.custom_op("mine::rms_norm", mutates_args=())
def rms_norm(x: torch.Tensor) -> torch.Tensor:
    return x * x.square().mean(-1, keepdim=True).rsqrt()

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)
    def forward(self, x):
        for _ in range(2):
            hidden = self.layer(x)
            doubled[(1,)](hidden, twice := torch.empty_like(hidden), SIZE=256)
            assert torch.equal(twice.cpu(), 2 * hidden.cpu())
            x = rms_norm(twice).exp()
        return x
def get_inputs():
    return [torch.randn(8, 32)]
def get_init_inputs():
    return []
"""


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_models_own_kernels_are_regions_with_times_that_count_in_the_sum(cli, tmp_path, device):
    (tmp_path / "own.py").write_text(OWN)
    where = ["hardware=cpu", "env.vars.TRITON_INTERPRET=1"] if device == "cpu" else []
    words = "task=file", "task.path=own.py", "incumbent=eager", "timer.max_s=0.01", *where
    done = cli("rank", *words, "--json")
    assert done.status == 0, done.err
    regions = {each["params"]["region"]: each["metrics"] for each in done.lines}
    for name in ("doubled_1", "rms_norm_1"):
        assert (regions[name]["calls"], "floor_us" in regions[name]) == (2, False)
    total_us = sum(each["calls"] * each["eager.time_us"] for each in regions.values())
    ranking = mlflow_client().get_run(done.lines[0]["tags"]["sweep"])
    assert ranking.data.metrics["regions_us"] == pytest.approx(total_us)
    assert "cannot be seen" not in done.err


HALVING = """
import torch, triton, triton.language as tl
import harness

@triton.jit
def halve(weight, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(weight + at, tl.load(weight + at) / 2)

model = torch.nn.Linear(16, 16)
before = model.weight.detach().clone()

def step(x):
    model(x).sum().backward()
    halve[(1,)](model.weight, SIZE=256)

harness.rank(step, torch.randn(8, 16), hardware="h100_sxm")
assert torch.equal(model.weight, before)
"""


@pytest.mark.slow
def test_a_weight_that_a_triton_kernel_writes_is_put_back(tmp_path):
    (tmp_path / "step.py").write_text(HALVING)
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, tmp_path / "step.py"], env=variables, check=True)
