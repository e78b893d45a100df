"""`rank task=trace`, as a person uses it."""

from pathlib import Path

import pytest
import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

import harness
from tests.engine.traces.made import busy_day
from tests.kit import BRIEF, mlflow_client

TRACE = "task=trace", "task.path=trace.json"
WITHOUT_A_GPU = "env.vars.CUDA_VISIBLE_DEVICES=-1"


def by_region(done):
    assert done.status == 0, done.err
    return {each["params"]["region"]: each for each in done.lines}


def test_a_trace_is_ranked_on_its_own_card_without_a_gpu(cli):
    busy_day().save(Path("trace.json"))
    regions = by_region(cli("rank", *TRACE, WITHOUT_A_GPU, "--json"))
    assert sum(each["metrics"]["trace_us"] for each in regions.values()) == 460
    product = regions["mm_1"]
    flops, moved = 2 * 1024 * 512 * 2048, 2 * (1024 * 512 + 512 * 2048 + 1024 * 2048)
    assert (product["metrics"]["flops"], product["params"]["hardware"]) == (flops, "h100_sxm")
    floor_us = max(flops / 989.4e6, moved / 3.35e6)
    assert product["metrics"]["trace_floor_us"] == pytest.approx(2 * floor_us, rel=0.001)
    ranking = product["tags"]["sweep"]
    shown = " ".join(cli("show", ranking).out.split())
    assert "360.0 µs (72%) compute, 70.00 µs (14%) collectives, 30.00 µs (6%) copies" in shown
    assert "40.00 µs (8%) idle" in shown
    assert "25.00 µs in replayed_1: it ran in a CUDA graph" in shown
    assert "CUDA graph" in cli("show", regions["replayed_1"]["run_id"]).out
    assert cli("apply", ranking).refused("no model")
    assert cli("extract", regions["replayed_1"]["run_id"]).refused("CUDA graph")
    assert cli("report", ranking, "--out", "page.html").status == 0
    assert cli("compare", ranking, ranking).status == 0
    assert len(harness.load_runs().query("status == 'not_applicable'")) == 5
    assert mlflow_client().get_run(product["run_id"]).data.metrics["trace_us"] == 300


def test_on_an_unknown_card_a_trace_has_its_times_and_no_floors(cli):
    busy_day("Some Card").save(Path("trace.json"))
    done = cli("rank", *TRACE, WITHOUT_A_GPU, "--json")
    assert "floor_us" not in by_region(done)["mm_1"]["metrics"]
    assert "hardware=NAME" in done.err


def test_times_from_another_device_are_not_set_against_the_traces(cli):
    busy_day().save(Path("trace.json"))
    done = cli("rank", *TRACE, "hardware=b200")
    assert "from NVIDIA H100 80GB HBM3, and the other figures are for b200" in done.out


@pytest.mark.slow
def test_a_recorded_trace_is_rebuilt_and_timed(cli):
    layer, x = torch.nn.Linear(32, 16), torch.randn(8, 32)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as seen, torch.no_grad():
        layer(x), layer(x)
    seen.export_chrome_trace("trace.json.gz")
    regions = by_region(cli("rank", "task=trace", "task.path=trace.json.gz", *BRIEF, "--json"))
    metrics = regions["addmm_1"]["metrics"]
    assert (metrics["calls"], metrics["flops"]) == (2, 2 * 8 * 32 * 16 + 8 * 16)
    assert metrics["eager.time_us"] > 0
    assert cli("extract", regions["addmm_1"]["run_id"], "--out", "task.py").status == 0
    assert "aten.addmm(" in Path("task.py").read_text()


@pytest.mark.gpu
def test_a_training_steps_trace_adds_up_and_is_rebuilt_on_its_gpu(cli):
    nn, tokens = torch.nn, torch.randint(512, (4096,), device="cuda")
    model = nn.Sequential(nn.Embedding(512, 1024), nn.LayerNorm(1024), nn.Linear(1024, 512))
    optimiser = torch.optim.AdamW(model.to(tokens.device, torch.bfloat16).parameters())

    def step():
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens).backward()
        optimiser.step()
        torch.cuda.synchronize()

    step()
    with profile(record_shapes=True) as seen:
        step()
    seen.export_chrome_trace("trace.json")
    kernels = (each for each in seen.events() if each.device_type == DeviceType.CUDA)
    gpu_us = sum(each.device_time for each in kernels if not each.is_user_annotation)
    regions = by_region(cli("rank", *TRACE, "incumbent=eager", "timer.max_s=0.05", "--json"))
    rows = [each["metrics"] for each in regions.values()]
    assert sum(each["trace_us"] for each in rows) == pytest.approx(gpu_us, rel=0.02)
    assert all("eager.time_us" in each for each in rows if "floor_us" in each)
    product = regions["addmm_1"]["metrics"]
    assert product["flops"] == 2 * 4096 * 1024 * 512 + 4096 * 512
    assert product["eager.time_us"] > 0
    assert regions["optimiser"]["tags"]["status"] == "not_applicable"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["rank", "task=trace"], "needs task.path"),
        (["rank", "task=trace", "task.path=gone.json"], "No such file"),
        (["rank", "task=trace", "task.path=."], "not a file"),
        (["rank", *TRACE, "task.dtype=fp16"], "no task settings"),
        (TRACE, "harness rank task=trace"),
    ],
)
def test_what_is_no_ranking_of_a_trace_is_refused(cli, words, said):
    busy_day().save(Path("trace.json"))
    assert cli(*words).refused(said)


def test_a_task_file_may_be_called_trace(quick, task_file):
    assert quick(*task_file(name="trace.py")).run["params"]["task"] == "trace"
