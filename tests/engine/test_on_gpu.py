"""What only a GPU can show. The bounds on times are about being right, not about being fast."""

import csv
import json

import pytest

from tests.kit import ROOT, artifacts_of

pytestmark = pytest.mark.gpu

SPIN = "task=file", f"task.path={ROOT / 'scripts/benchmarks/spin.py'}", "incumbent=eager"
ON_A_SIDE_STREAM = """
def library(x):
    with torch.cuda.stream(SIDE.setdefault(0, torch.cuda.Stream())):
        torch.cuda._sleep(CYCLES)
    return x * 2
def reference(x):
    if x.is_cuda:
        torch.cuda._sleep(CYCLES)
    return x * 2
SIDE, CYCLES = {}, 1_000_000
"""
NO_PROFILER = """
def refuse(*arguments, **options):
    raise RuntimeError("CUPTI is not available")
torch.autograd.profiler.profile.__enter__ = refuse
"""
SLOW_TO_LAUNCH = """
def library(x):
    y = x + 0
    time.sleep(0.002)
    return y * 2
"""


@pytest.mark.parametrize("us", [2, 1000])
def test_the_trace_reads_a_known_time_and_names_the_kernel(cli, us):
    run = cli(*SPIN, f"task.shape.us={us}", "--json").run
    assert (run["params"]["timer"], run["metrics"]["eager.kernels"]) == ("trace", 1)
    assert run["metrics"]["time_us"] == pytest.approx(us, abs=1, rel=0.005)
    with (artifacts_of(run) / "kernels.csv").open() as table:
        assert [row["kernel"] for row in csv.DictReader(table)] == ["_spin"]
    [trial] = json.loads((artifacts_of(run) / "measurement.json").read_text())["trials"]
    assert all(state["sm_mhz"] for state in trial["outcomes"][0]["timing"]["states"])


def test_without_the_profiler_events_take_over(cli, task_file):
    run = cli(*task_file(NO_PROFILER), "incumbent=eager", "--json").run
    assert (run["params"]["timer"], run["tags"]["status"]) == ("events", "ok")
    assert "events was used" in run["tags"]["warnings"]


# Without the profiler the second clock is the host's, which counts other programs' turns too.
@pytest.mark.gpu(alone=True)
@pytest.mark.parametrize(
    ("timer", "more"), [("events", ""), ("trace", NO_PROFILER)], ids=["asked for", "as a fallback"]
)
def test_under_events_a_candidate_gains_nothing_by_a_side_stream(judge, timer, more):
    kernels, words = f"import torch{ON_A_SIDE_STREAM}", ("hardware=auto", f"timer={timer}")
    honest, hiding = (
        judge(kernels, *words, task=more, name=f"kernels.py:{name}").run
        for name in ("reference", "library")
    )
    assert (honest["params"]["timer"], honest["tags"]["candidate.status"]) == ("events", "ok")
    assert "candidate_retimed" not in honest["tags"].get("caveats", "")
    assert "candidate_retimed" in hiding["tags"]["caveats"]
    assert hiding["metrics"]["candidate.time_us"] > 0.95 * honest["metrics"]["candidate.time_us"]


def test_work_on_a_side_stream_is_counted(cli, task_file):
    metrics = cli(*task_file(ON_A_SIDE_STREAM), "incumbent=[eager,library]", "--json").run[
        "metrics"
    ]
    assert metrics["library.busy_us"] == pytest.approx(metrics["eager.busy_us"], rel=0.05)


def test_the_hosts_time_to_launch_is_not_counted(cli, task_file):
    metrics = cli(*task_file(SLOW_TO_LAUNCH), "incumbent=library", "--json").run["metrics"]
    assert metrics["library.kernels"] == 2
    assert metrics["time_us"] < 100


def test_the_timer_knows_whether_the_gpu_could_have_waited_for_the_host(cli, task_file):
    more = "def library(x): return x * (2 + 0 * x[0].item())\n"
    run = cli(*task_file(more), "incumbent=[eager,library]", "timer.max_s=0.1", "--json").run
    [trial] = json.loads((artifacts_of(run) / "measurement.json").read_text())["trials"]
    queued = {each["name"]: each["timing"]["is_queued"] for each in trial["outcomes"]}
    assert queued == {"eager": True, "library": False}


def test_inputs_that_fit_in_the_cache_come_from_memory(cli, task_file):
    more = """
def reference(x): return x.sum()
def work(n, *, dtype): return {"bytes": n * dtype.itemsize}
"""
    run = cli(*task_file(more), f"task.shape.n={2**22}", "incumbent=eager", "--json").run
    assert run["metrics"]["headroom"] > 1


def test_an_illegal_access_fails_one_incumbent_only(cli, task_file):
    more = "def library(x): return x[torch.full_like(x, 10**9, dtype=torch.long)]\n"
    tags = cli(*task_file(more), "incumbent=[library,eager]", "--json").run["tags"]
    assert (tags["library.status"], tags["eager.status"]) == ("failed", "ok")


def test_attention_too_long_for_eager_is_still_checked_and_timed(cli):
    shape = "task.shape={batch:2,heads:16,seq:32768,head_dim:128,causal:true}"
    run = cli("task=attention", shape, "incumbent=[eager,library]", "timer.max_s=0.1", "--json").run
    assert "OutOfMemoryError" in run["tags"]["eager.reason"]
    assert (run["tags"]["best"], run["tags"]["library.status"]) == ("library", "ok")
    assert run["metrics"]["library.error"] < 2**-7


@pytest.mark.parametrize(
    "words",
    [
        "task=gemm task.dtype=fp8",
        "task=gemm task.dtype=int8",
        "task=gemm task.dtype=fp32 task.allow_tf32=true",
        "task=attention task.shape={kv_heads:2,seq:1,seq_kv:4096}",
        "task=attention task.shape={seq:512,seq_kv:1024,causal:true} task.dtype=fp16",
    ],
)
def test_library_calls_are_right_and_not_under_the_floor(cli, words):
    done = cli(*words.split(), "incumbent=library", "timer.max_s=0.1", "--json")
    if done.refused("has no"):
        pytest.skip("this card lacks the precision")
    assert "incumbent_failed" not in done.run["tags"].get("caveats", ""), done.run["tags"]
    assert done.run["metrics"]["headroom"] > 0.97


def test_the_datasheet_of_the_card_present_is_not_projected(cli):
    run = cli(*SPIN, "--json").run
    assert run["tags"]["status"] == "ok", run["tags"]
    device = run["params"]["device"]
    done = cli(*SPIN, f"hardware={device}", "--json")
    if done.refused("unknown hardware"):
        pytest.skip("there is no datasheet of this card")
    assert (done.run["tags"]["status"], done.run["tags"]["ceilings"]) == ("ok", "datasheet")


def test_inputs_that_cannot_fit_are_refused(cli):
    assert cli("task=softmax", "task.shape.rows=4000000").refused("of memory")


def test_a_replay_is_no_slower_and_three_percent_is(cli):
    run_id = cli(*SPIN, "task.shape.us=200", "--json").run["run_id"]
    slower = cli(*SPIN, "task.shape.us=206", "--json").run["run_id"]
    assert cli("replay", run_id, "--bisect").status == 0
    assert cli("compare", run_id, slower, "--by", "shape.us", "--check").status == 1


def test_a_grader_with_an_fp32_attention_spec_reads_t4(cli):
    path = ROOT / "examples/attention-grader"
    tags = cli("task=file", f"task.path={path}", "incumbent=quick", "--json").run["tags"]
    assert (tags["tier"], tags["best"], tags["compile.status"]) == ("T4", "library", "skipped")


def test_work_that_depends_on_the_data_is_counted_on_the_gpu(cli):
    words = "task=expr", "task.expr=x[x > 0]", "task.inputs={x:[1000000]}", "incumbent=eager"
    run = cli(*words, "--json").run
    assert (run["tags"]["status"], run["tags"]["work"]) == ("ok", "counted_on_data")
    assert run["metrics"]["bytes"] == pytest.approx(2e6 + 1e6, rel=0.01)


def test_a_triton_reference_without_declared_work_is_sized_by_its_tensors(cli, tmp_path):
    text = (ROOT / "scripts/benchmarks/spin.py").read_text().replace("if like.is_cuda:", "if True:")
    (tmp_path / "spin.py").write_text(text + "\ndel work\n")
    run = cli("task=file", "task.path=spin.py", "incumbent=eager", "--json").run
    assert (run["tags"]["status"], run["metrics"]["bytes"]) == ("ok", 2 + 2)
    assert "estimated_work" in run["tags"]["caveats"]


def test_compiled_incumbents_are_right_and_fuse_what_eager_does_not(cli):
    run = cli("task=swiglu", "task.shape.rows=2048", "timer.max_s=0.1", "--json").run
    kernels = {name: run["metrics"][f"{name}.kernels"] for name in ("compile", "max_autotune")}
    assert kernels == {"compile": 1, "max_autotune": 1}
    assert run["metrics"]["eager.kernels"] > 1
    assert (run["tags"]["autocast.status"], run["tags"]["tier"]) == ("ok", "T4")


def test_tritons_cache_keys_name_the_assembler_that_inductor_uses(cli, task_file):
    more = """
def check(output, expected, inputs):
    if not torch.equal(output, expected):  # as in the trial of this check, before any compile
        return "they differ"
    from triton.backends.nvidia.compiler import get_ptxas_version as version
    major, minor = torch.cuda.get_device_capability()
    assert version(10 * major + minor) == version.__wrapped__(10 * major + minor)
"""
    run = cli(*task_file(more), "incumbent=compile", "cache=cold", "--json").run
    assert run["tags"]["compile.status"] == "ok", run["tags"]


def test_an_option_of_inductors_overrules_the_tuned_modes_own(cli):
    words = "task=softmax", "task.shape={rows:64,cols:4096}", "incumbent=max_autotune"
    run = cli(*words, "env.inductor.coordinate_descent_tuning=false", "--json").run
    assert run["tags"]["max_autotune.status"] == "ok", run["tags"]
