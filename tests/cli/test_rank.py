"""`rank`, as a person uses them."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import harness
from harness.analysis.regions import minor_among, winner
from harness.config.points import points_of
from harness.core.events import ModelCut, ModelTimed
from harness.core.measurement import DeviceState
from harness.core.regions import ModelTime
from harness.core.run import Run
from harness.core.verdict import CAVEAT_MEANINGS
from harness.engine.timing.devices import open_device
from harness.engine.trials import survey, whole
from harness.pipeline import apply, rank
from harness.report.regions import print_ranking
from harness.runner import models
from tests.kit import QUICK, lean_python, measurement_of, mlflow_client, timed

BRIEF = *QUICK, "timer=best_of", "timer.warmup=1", "timer.calls=2"
MODEL = """
import torch
from torch import nn
rows = 64
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("<b>a</b>", "b")})
        self.norm = nn.LayerNorm(32)
    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x).relu()
        return self.norm(x)
def get_inputs():
    return [torch.randn(rows, 32)]
def get_init_inputs():
    return []
"""
NORM = """
import torch.nn.functional as F
def run(x, weight, bias):
    print(len(x), file=open("calls", "a"))
    return F.layer_norm(x, [32], weight, bias)
def lazy(x, weight, bias):
    return F.layer_norm(x, [32])
"""
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 512}
LLAMA |= {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}


@pytest.fixture
def model():
    Path("model.py").write_text(MODEL)
    Path("norm.py").write_text(NORM)
    return "task=file", "task.path=model.py"


@pytest.fixture
def config():
    pytest.importorskip("transformers")

    def write(encoding="utf-8-sig", **more):
        Path("mine").mkdir(exist_ok=True)
        Path("mine/config.json").write_text(json.dumps(LLAMA | more), encoding=encoding)
        return "task=hf", "task.model=mine"

    return write


def by_region(done):
    assert done.status == 0, done.err
    return {run["params"]["region"]: run for run in done.lines}


def parent_of(regions):
    return mlflow_client().get_run(next(iter(regions.values()))["tags"]["sweep"])


def imported(name, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, name, raising=False)
    return importlib.import_module(name)


def test_each_region_is_a_run_under_one_parent_that_sums_them(cli, model):
    regions = by_region(cli("rank", *model, *BRIEF, "incumbent=[eager,library]", "--json"))
    assert {name: run["metrics"]["calls"] for name, run in regions.items()} == {
        "product_1": 2,
        "norm_1": 1,
    }
    assert regions["product_1"]["tags"]["modules"] == "layers.<b>a</b>, layers.b"
    figures, parent = [run["metrics"] for run in regions.values()], parent_of(regions).data
    for each in figures:
        assert each["switch_us"] == each["calls"] * (each["eager.time_us"] - each["time_us"])
        assert each["kernel_us"] == each["calls"] * (each["time_us"] - each["floor_us"])
    gains = [each["switch_us"] + each["kernel_us"] for each in figures]
    assert gains == sorted(gains, reverse=True)
    assert parent.tags["kind"] == "rank"
    assert parent.metrics["regions_us"] == pytest.approx(
        sum(e["calls"] * e["eager.time_us"] for e in figures)
    )
    assert parent.metrics["model_us"] > 0
    assert "1. **norm_1** calls" in parent.tags["mlflow.note.content"]
    assert cli("report", "latest").status == 0
    assert "layers.&lt;b&gt;a" in Path("report.html").read_text()
    assert "To gain" in cli("resume=latest").out
    assert parent_of(regions).data.metrics["model_us"] == parent.metrics["model_us"]
    again = cli("replay", regions["product_1"]["run_id"], "--json").run
    assert (again["params"]["region"], again["metrics"]["calls"]) == ("product_1", 2)


@pytest.mark.slow
def test_a_ranking_is_projected_from_floors_and_two_stand_side_by_side(cli, model):
    for rows in (2**20, 2**21):
        regions = by_region(
            cli("rank", *model, f"task.shape.rows={rows}", "hardware=b200", "--json")
        )
    norm_us = (2 * 2**21 + 2) * 32 * 4 / 8e6
    assert regions["norm_1"]["metrics"]["floor_us"] == pytest.approx(norm_us)
    assert "model_us" not in parent_of(regions).data.metrics
    rows = cli("compare", "latest~1", "latest", "--csv").out.splitlines()
    assert [float(row.rpartition(",")[2]) for row in rows[1:]] == pytest.approx([2] * 3, rel=1e-3)
    assert cli("apply", "latest").refused("has no times")
    assert "def reference" in cli("extract", regions["norm_1"]["run_id"]).out


@pytest.mark.slow
def test_several_shapes_are_ranked_side_by_side_and_one_that_fails_costs_no_other(cli, model):
    done = cli("rank", "-m", *model, "task.shape.rows=8,-1,4096", "hardware=b200")
    assert (done.status, "no ranking for rows=-1" in done.err) == (1, True)
    last = done.out.splitlines()
    assert last[-6].split() == ["region", "rows=8", "rows=4096", "modules"]
    # Each of the three layers reads and writes its rows, and a product reads 33 more as weights.
    assert last[-3].split() == ["norm", f"{18 / 116:.0%}", f"{8194 / 24644:.0%}", "norm"]


@pytest.mark.slow
def test_from_a_row_to_a_kernel_to_a_model_that_can_be_imported(cli, model, monkeypatch):
    python = lean_python("lean")
    regions = by_region(cli("rank", *model, *BRIEF, f"env.python={python}", "--json"))
    ranking = parent_of(regions).info.run_id
    assert cli("extract", regions["norm_1"]["run_id"], "--out", "task.py").status == 0
    assert "eager" in subprocess.check_output([python, "task.py"], text=True)
    assert cli("task=file", "task.path=task.py", *QUICK, "candidate.path=norm.py:run").status == 0

    wrong = cli("apply", ranking, "norm_1=norm.py:lazy")
    assert (wrong.status, Path("fast_model").exists()) == (1, False)
    assert "the kernel for norm_1 has no time" in wrong.err
    assert cli("apply", ranking, "norm_9=norm.py").refused("norm_1")
    done = cli("apply", ranking, "norm_1=norm.py:run")
    assert "Predicted" in done.out, done.err
    assert {"predicted_us", "applied_us"} <= parent_of(regions).data.metrics.keys()

    other, x = imported("model", monkeypatch).Model(), torch.randn(64, 32)
    fast = imported("fast_model", monkeypatch).accelerate(other)
    torch.testing.assert_close(fast(x), other(x))
    Path("calls").unlink()
    fast(x)
    assert Path("calls").read_text() == "64\n"
    assert cli("apply", ranking, "--out", "lean").refused("apply has no record of writing it")


@pytest.mark.slow
def test_the_whole_model_is_compiled_beside_its_regions_and_each_winner_loads(cli, model):
    regions = by_region(cli("rank", *model, *BRIEF, "incumbent=compile", "--json"))
    assert parent_of(regions).data.metrics["model_compiled_us"] > 0
    x, weight, bias = torch.randn(64, 32), torch.randn(32), torch.randn(32)
    kernels = {}
    for name, run in regions.items():
        assert cli("extract", run["run_id"], "--out", f"{name}.py").status == 0
        kernels[name] = harness.load_kernel(f"{name}.py", "compile", device="cpu")
    torch.testing.assert_close(
        kernels["norm_1"](x, weight, bias), torch.layer_norm(x, [32], weight, bias)
    )
    square = torch.randn(32, 32)
    torch.testing.assert_close(kernels["product_1"](bias, x, square), (x @ square.T + bias).relu())
    with pytest.raises(harness.BadInput, match="unknown incumbent"):
        harness.load_kernel("norm_1.py", "fastest")


@pytest.mark.parametrize("seen", [(True, False), (False, True), (False, False)])
def test_a_models_time_notes_another_program_before_or_after_it(seen):
    device, states = open_device("cpu"), (DeviceState(shared=each) for each in seen)
    device.state = lambda: next(states)
    [found] = whole.time_whole({"eager": list}, device, whole.BRIEF_TIMING)
    assert found.is_shared == any(seen)


@pytest.mark.slow
def test_a_shared_gpu_is_said_for_as_long_as_its_times_stand(cli, model, monkeypatch):
    def disturbed(*arguments):
        shared = ModelTimed(ModelTime("eager", 120, is_shared=True))
        return [*models.survey(*arguments), shared]

    monkeypatch.setattr(rank, "survey", disturbed)
    regions = by_region(cli("rank", *model, *BRIEF, "--json"))
    for is_shared in (True, False):
        times = {
            name: ModelTime(name, 90, None, 0, "", is_shared)
            for name in ("eager", "compiled", "plain")
        }
        monkeypatch.setattr(apply, "applied_times", lambda *_, times=times, **__: times)
        for said in (cli("apply", "latest").out, parent_of(regions).data.tags["warnings"]):
            assert "using the GPU while the eager model" in said
            assert ("using the GPU while the applied model" in said) == is_shared


@pytest.mark.slow
def test_a_live_model_gives_a_frame_and_is_left_as_it_was(cli):
    live = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
    frame = harness.rank(live, torch.randn(4, 8), incumbent="eager", timer={"max_s": 0.01})
    assert dict(zip(frame["region"], frame["modules"], strict=True)) == {
        "product_1": "0",
        "norm_1": "1",
    }
    assert frame.attrs["regions_us"] == pytest.approx(frame["eager.time_us"].sum())
    assert not live[1].running_mean.any()
    with pytest.raises(harness.BadInput, match="no task or env"):
        harness.rank(live, torch.randn(4, 8), dtype="fp16")


@pytest.mark.slow
def test_decoding_reads_a_cache_of_the_length_that_was_asked_for(cli, config):
    shape = "task.phase=decode", "task.shape={batch:8,seq:300}"
    attention = by_region(cli("rank", *config(), *shape, "hardware=b200", "--json"))["attention_1"]
    keys_and_values, queries_and_outputs = 2 * 8 * 2 * 300 * 32, 2 * 8 * 4 * 32
    assert attention["metrics"]["bytes"] == 2 * (keys_and_values + queries_and_outputs)
    assert attention["metrics"]["calls"] == 3
    assert cli("rank", *config(), *shape, "task.shape.seq=1").refused("error: task.phase=decode")


@pytest.mark.slow
def test_a_model_too_large_for_the_device_has_regions_and_no_time(config, monkeypatch, tmp_path):
    monkeypatch.setattr(survey, "_WEIGHTS_SHARE", 0)
    [point], events = points_of([*config(), "task.shape.seq=8"]), []
    survey.survey_task(point.request, tmp_path, open_device("cpu"), False, events.append)
    [cut] = [each for each in events if isinstance(each, ModelCut)]
    calls = {each.region.name: each.region.calls for each in cut.regions}
    assert (calls["norm_1"], calls["add_norm_1"] + calls["add_norm_2"]) == (1, 6)
    assert "too large" in cut.spec.warnings[0]
    assert not any(isinstance(each, ModelTimed) for each in events)


@pytest.mark.slow
def test_a_training_step_has_three_times_the_products_of_its_forward_pass(cli, config):
    def flops(phase):
        words = *config(num_hidden_layers=1), f"task.phase={phase}", "task.shape.seq=16"
        return parent_of(by_region(cli("rank", *words, "hardware=b200", "--json"))).data.metrics[
            "flops"
        ]

    assert flops("train") == pytest.approx(3 * flops("prefill"), rel=0.02)


@pytest.mark.slow
def test_a_models_own_code_runs_only_when_it_is_asked_for(cli, config):
    words = config("utf-8", model_type="mine", auto_map={"AutoConfig": "own.Config"})
    Path("mine/own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    assert cli("rank", *words, "hardware=b200").refused("task.remote_code=true")
    assert not Path("ran").exists()
    cli(
        "rank",
        *words,
        "hardware=b200",
        "task.remote_code=true",
        f"env.vars.HF_MODULES_CACHE={Path.cwd()}/hf",
    )
    assert Path("ran").exists()


@pytest.mark.integration
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "region", "calls"),
    [("distilbert/distilgpt2", "attention_", 6), ("google/vit-base-patch16-224", "norm_", 25)],
)
def test_a_model_from_the_hub_is_ranked_from_its_config(cli, name, region, calls):
    try:
        pytest.importorskip("transformers").AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip("needs the hub")
    words = "task=hf", f"task.model={name}", "task.dtype=fp32", "task.shape.batch=1"
    regions = by_region(cli("rank", *words, *BRIEF, "--json"))
    assert sum(run["metrics"]["calls"] for key, run in regions.items() if region in key) == calls


@pytest.mark.slow
def test_resnet_50_has_its_53_convolutions(cli):
    pytest.importorskip("timm")
    regions = by_region(cli("rank", "task=timm", "task.model=resnet50", "hardware=b200", "--json"))
    assert sum(r["metrics"]["calls"] for name, r in regions.items() if "convolution" in name) == 53


@pytest.mark.gpu
@pytest.mark.parametrize(("phase", "incumbent"), [("prefill", "quick"), ("train", "eager")])
def test_on_a_gpu_a_small_model_waits_for_the_host_and_its_winners_are_right(
    cli, config, phase, incumbent
):
    done = cli(
        "rank", *config(), f"task.phase={phase}", f"incumbent={incumbent}", "timer.max_s=0.1"
    )
    assert (done.status, "waits for the host" in done.out.splitlines()[1]) == (0, True), done.err
    applied = cli("apply", "latest").out
    assert "Right, at" in applied
    assert "GRAPH = True" in Path("fast_model/__init__.py").read_text()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("task=hf", "needs task.model"),
        ("task=gemm task.phase=decode", "go with task=hf"),
        ("task=hf task.model=a task.phase=generate", "unknown phase"),
        ("task=gemm candidate=k.py", "harness apply"),
        ("task=gemm incumbent=none", "incumbent=none"),
        ("sweep=llama3_8b_decode", "one model at one shape"),
        ("task=gemm hydra/launcher=slurm", "node with the GPU"),
    ],
)
def test_what_cannot_be_ranked_is_refused(cli, words, said):
    assert cli("rank", "hardware=b200", *words.split()).refused(said)


def test_only_regions_within_a_hundredth_of_the_time_are_minor():
    assert minor_among({"a": 985, "b": 6, "c": 5, "d": 4}) == {"c", "d"}


def test_a_winner_is_beyond_the_noise_and_no_cuda_graph():
    def won(compile_us):
        times = [timed("eager", 100), timed("compile", compile_us), timed("rewritten.graph", 10)]
        return winner("a", 3, measurement_of(times), may_change=True)

    assert (won(99).kernel, won(50).kernel) == ("eager", "compile")


@pytest.mark.parametrize(("library_us", "kernel"), [(49.9, "compile"), (40, "library")])
def test_a_kernel_must_beat_what_inductor_would_do_in_its_place(library_us, kernel):
    times = [timed("eager", 100), timed("compile", 50), timed("library", library_us)]
    assert winner("a", 3, measurement_of(times), may_change=True).kernel == kernel


def test_in_training_only_a_librarys_kernel_can_win():
    times = [timed("eager", 100), timed("rewritten.norm", 30), timed("liger", 40)]
    assert winner("a", 3, measurement_of(times), may_change=True, trains=True).kernel == "liger"


@pytest.mark.parametrize(("time_us", "shown"), [(99, "a tie"), (50, "compile")])
def test_a_ranking_names_no_winner_within_the_noise(capsys, time_us, shown):
    figures = {"calls": 1, "eager.time_us": 100, "time_us": time_us, "switch_us": 100 - time_us}
    settings = {"device": "card", "incumbent": "all"}
    region = Run(params=settings | {"region": "a"}, metrics=figures, tags={"best": "compile"})
    print_ranking(Run(name="rank mine", params=settings), [region])
    printed = capsys.readouterr().out
    assert [each for each in ("a tie", "compile") if each in printed] == [shown]


def test_a_model_that_waits_for_the_host_says_so_first(capsys):
    figures = {"model_us": 40_000, "model_busy_us": 10_000}
    print_ranking(Run(name="rank mine", params={"device": "card"}, metrics=figures), [])
    assert "waits for the host 75% of the time" in capsys.readouterr().out.splitlines()[1]


def test_a_ranking_names_the_regions_whose_times_were_disturbed(capsys):
    def region(name, caveats):
        return Run(params={"region": name}, tags={"caveats": caveats})

    regions = [region("a", "shared_gpu,launch_bound"), region("b", "shared_gpu,throttled")]
    print_ranking(Run(name="rank mine", params={"device": "card"}), regions)
    said = [
        line.split(None, 1)[1] for line in capsys.readouterr().out.splitlines() if "Cav" in line
    ]
    assert said == [CAVEAT_MEANINGS["shared_gpu"], f"In b: {CAVEAT_MEANINGS['throttled']}"]
