"""The kinds of candidate, and what becomes of one that goes wrong."""

import json
import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from harness.analysis.compare.intervals import speedup_of
from harness.core.codec import decode
from harness.core.measurement import Measurement
from harness.core.results import results_of
from tests.kit import QUICK, ROOT, TINY, UNFLUSHED, artifacts_of, eventually, is_running

RIGHT = "def run(x): return x + x\n"
PROBLEM = """
import torch
from torch import nn
features = 16
class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear, self.norm = nn.Linear(features, 8), nn.BatchNorm1d(8)
    def forward(self, x):
        return self.norm(self.linear(x))
def get_inputs(): return [torch.randn(32, features)]
def get_init_inputs(): return [features]
"""
MODEL_NEW = """
import torch
class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.offset = torch.nn.Parameter(torch.ones(8))
        self.w = torch.nn.Parameter(torch.zeros(8, features))
        self.bn = torch.nn.BatchNorm1d(8)
    def forward(self, x):
        y = x @ self.w.T + self.offset
        return (y - y.mean(0)) / (y.var(0, unbiased=False) + 1e-5).sqrt()
"""
TIRX = """
from tvm.script import tirx as T
def doubling(N, factor=2):
    @T.prim_func
    def main(X: T.Buffer((N,), "float32"), Y: T.Buffer((N,), "float32")):
        for i in range(N):
            Y[i] = X[i] * T.float32(factor)
    return main
run = doubling(1024)
"""


def verdict(done):
    tags = done.run["tags"]
    return tags["candidate.status"], tags.get("candidate.reason", "")


def test_the_score_follows_from_the_times(judge):
    slow = "def reference(x):\n    time.sleep(0.02)\n    return x * 2\n"
    done = judge(RIGHT, "incumbent=eager", "timer=trace", task=slow)
    params, metrics = done.run["params"], done.run["metrics"]
    own, best, floor = (metrics[key] for key in ("candidate.time_us", "time_us", "floor_us"))
    assert (done.status, params["candidate"], done.run["tags"]["best"]) == (0, "kernel", "eager")
    assert metrics["candidate.speedup"] == pytest.approx(best / own)
    # Three samples on a busy machine may prove no speed-up. test_intervals.py has those that do.
    stored = json.loads((artifacts_of(done.run) / "measurement.json").read_text())
    measurement = decode(Measurement, stored)
    eager, candidate = results_of(measurement)
    ratio = speedup_of(candidate, eager, measurement, measurement)
    low, high = metrics["candidate.speedup_low"], metrics["candidate.speedup_high"]
    assert (low, high) == pytest.approx((ratio.low, ratio.high))
    assert 0 < low < best / own < high
    assert metrics["candidate.headroom"] == pytest.approx(own / floor)
    assert metrics["candidate.gbps"] == pytest.approx(2 * 1024 * 4 / own / 1e3)
    assert metrics["candidate.recovered_pct"] == pytest.approx(100 * (best - own) / (best - floor))
    assert (artifacts_of(done.run) / "candidate/kernel.py").read_text() == RIGHT


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = x * 2; y[17] += 1; return y", "at [17]"),
        ("y = x * 2; y[3] = float('nan'); return y", "nan at [3]"),
        ("return (x * 2)[1:]", "shape (1023,), expected (1024,)"),
        ("return (x * 2).double()", "dtype torch.float64"),
        ("return x * 2, x", "2 outputs, expected 1"),
        ("pass", "candidate.out_param"),
    ],
)
def test_a_wrong_answer_says_where_and_how(judge, body, words):
    done = judge(f"def run(x): {body}")
    assert (done.status, verdict(done)[0]) == (1, "wrong")
    assert words in verdict(done)[1]


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("def run(x:\n", "failed", "kernel.py, line 1: SyntaxError"),
        ("import no_such_module\n", "failed", "no_such_module"),
        ("def other(x): pass\n", "failed", "It has: other"),
        ("def run(n): pass\n", "failed", "candidate.factory=true"),
        ("def run(x):\n    raise ValueError('no')\n", "failed", "line 2: ValueError: no"),
        ("import ctypes\ndef run(x): ctypes.string_at(0)\n", "failed", "signal 11"),
        ("import time\ndef run(x): time.sleep(60)\n", "timeout", "timeout_s=3"),
    ],
)
@pytest.mark.slow
def test_a_broken_candidate_leaves_the_incumbents_their_results(judge, text, status, words):
    done = judge(text, "incumbent=eager", f"timeout_s={3 if status == 'timeout' else 60}")
    assert (done.status, done.run["tags"]["status"], verdict(done)[0]) == (1, "ok", status)
    assert words in verdict(done)[1]
    assert "incumbent_failed" not in done.run["tags"]["caveats"]
    assert done.run["metrics"]["eager.time_us"]


def test_a_program_that_a_candidate_leaves_behind_is_ended(judge):
    text = "import subprocess\nsubprocess.run('setsid sleep 60 & echo $! > pid', shell=True)\n"
    assert verdict(judge(text + RIGHT))[0] == "ok"
    assert eventually(lambda: not is_running(int(Path("pid").read_text())), 5)


@pytest.mark.slow
def test_an_output_argument_starts_poisoned_unless_it_is_zeroed(judge):
    adds, words = "def run(x, out): out += 2 * x\n", ["candidate.out_param=true"]
    assert "nan" in verdict(judge(adds, *words))[1]
    assert verdict(judge(adds, *words, "candidate.zeroed=true")) == ("ok", "")


@pytest.mark.slow
def test_an_input_that_the_reference_updates_must_be_updated_alike(judge):
    task = "def reference(x):\n    x[:4] = 0\n    return x * 2\n"
    assert verdict(judge("def run(x):\n    x[:4] = 0\n    return x + x", task=task))[0] == "ok"
    forgets = "def run(x):\n    y = x + x\n    y[:4] = 0\n    return y"
    assert "output 1 has" in verdict(judge(forgets, task=task))[1]


@pytest.mark.parametrize(
    "task",
    [
        "def make_inputs(n, *, dtype, device): return torch.arange(n, dtype=dtype)\n",
        "def reference(x): return (x * x).mean() * 1e-6 + x.abs().max() // 100 + x.sign().abs()\n",
    ],
)
@pytest.mark.slow
def test_inputs_are_rescaled_where_a_new_seed_is_not_enough(judge, task):
    Path("like.py").write_text("import torch\ndef reference(x): return x * 2\n" + task)
    done = judge("from like import reference as run", task=task)
    assert (verdict(done)[0], "rescaled" in done.run["tags"]["warnings"]) == ("ok", True)


def test_a_kept_answer_is_wrong_even_if_the_task_ignores_the_seed(judge):
    task = "def make_inputs(n, *, dtype, device): return torch.arange(n, dtype=dtype)\n"
    keeps = "kept = []\ndef run(x):\n    kept.append(x * 2)\n    return kept[0].clone()"
    assert verdict(judge(keeps, task=task))[0] == "wrong"


@pytest.mark.slow
def test_only_the_first_check_has_values_that_a_candidate_could_foresee(judge):
    notes = "def run(x):\n    print(x[:2].tolist(), file=open('seen', 'a'))\n    return x + x\n"

    def values_seen():
        assert verdict(judge(notes, "candidate.seeds=1", "timer=trace"))[0] == "ok"
        lines = Path("seen").read_text().splitlines()
        Path("seen").unlink()
        return Counter(lines)

    first, second = values_seen(), values_seen()
    assert first & second == {next(iter(first)): 1, "[0.0, 0.0]": 1}  # and the row of zeros
    # At least three timed calls and a last check follow. One call is repeated to wear it out.
    assert (len(first) >= 5, sum(count > 1 for count in first.values())) == (True, 1)


def test_a_time_far_under_the_floor_is_flagged(judge):
    done = judge(RIGHT, task="def work(n, *, dtype): return {'bytes': 1e10}\n")
    assert "candidate_below_floor" in done.run["tags"]["caveats"]


@pytest.mark.parametrize(
    "text",
    [MODEL_NEW, "import torch\ndef run(x, w, b, *_): return torch.nn.BatchNorm1d(8)(x @ w.T)"],
)
@pytest.mark.slow
def test_a_kernelbench_candidate_gets_the_references_weights(quick, text):
    Path("problem.py").write_text(PROBLEM)
    Path("new.py").write_text(text)
    words = "task=file", "task.path=problem.py", "task.shape.features=24", "incumbent=none"
    assert verdict(quick(*words, "candidate=new.py")) == ("ok", "")


@pytest.mark.slow
def test_arguments_and_files_are_swept_and_each_candidate_is_scored(cli, task_file):
    Path("a b").mkdir()
    for name, factor in (("right", "2 + 0 * BLOCK"), ("wrong", "2 + BLOCK * (n == 16)")):
        Path(f"a b/{name}.py").write_text(f"def make(n, BLOCK): return lambda x: x * ({factor})")
    words = "candidate.path=a b/*.py:make", "candidate.factory=true", "candidate.args.BLOCK=0,1"
    done = cli("-m", *task_file(), *words, "task.shape.n=8,16", *QUICK, *UNFLUSHED)
    assert done.status == 1
    assert done.out.count("over 2 shapes (geometric mean)") == 3
    assert "wrong:make BLOCK=1: no score. It has no speed-up at 1 of 2 shapes." in done.out


@pytest.mark.slow
def test_a_sweep_logs_its_geometric_mean_and_worst_shape(cli, judge):
    ups = [
        run["metrics"]["candidate.speedup"]
        for run in judge(RIGHT, "-m", "incumbent=eager", "task.shape.n=8,16").lines
    ]
    [parent] = [run for run in cli("runs", "--json").lines if run["tags"].get("kind") == "sweep"]
    assert parent["metrics"]["candidate.speedup_geomean"] == pytest.approx(
        math.sqrt(ups[0] * ups[1])
    )
    assert parent["metrics"]["candidate.speedup_worst"] == min(ups)


@pytest.mark.slow
def test_a_replay_has_the_candidate_as_it_was_or_a_new_one(cli, judge, move_to):
    Path("helper.py").write_text("FACTOR = 2\n")
    old = judge("from helper import FACTOR\ndef run(x): return x * FACTOR").run
    Path("helper.py").write_text("FACTOR = 3\n")
    again = cli("replay", old["run_id"], "--json")
    assert (again.status, verdict(again)[0]) == (0, "ok")
    assert "candidate.ratio" in again.run["metrics"]
    edited = cli("replay", old["run_id"], "candidate.path=kernel.py", "--json")
    assert (edited.status, verdict(edited)[0]) == (1, "wrong")


def test_someone_elses_candidate_is_replayed_only_with_trust(cli, quick, move_to, tmp_path):
    Path("k.py").write_text("def run(x): return x.softmax(-1)  # theirs")
    run_id = quick(*TINY, "incumbent=none", "candidate=k.py").run["run_id"]
    cli("export", tmp_path / "runs.zip")
    move_to("other")
    cli("import", tmp_path / "runs.zip")
    done = cli("replay", run_id)
    assert (done.status, "# theirs" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("candidate.path=gone.py", "cannot read"),
        ("candidate.path=.", "is a folder"),
        ("candidate.path=k.txt", "must end in"),
        ("candidate.args.BLOCK=1", "needs a candidate"),
        ("candidate=challenger task=swiglu", "has no challenger"),
        ("candidate=challenger hardware=b200", "b200 is not here"),
    ],
)
def test_a_candidate_that_cannot_be_judged_is_refused(quick, words, said):
    assert quick(*words.split()).refused(said)


@pytest.mark.slow
def test_a_tirx_function_and_its_factory_are_compiled_and_checked(judge):
    pytest.importorskip("tvm_ffi")
    assert verdict(judge(TIRX)) == ("ok", "")
    words = "candidate.factory=true", "task.shape.n=64", "candidate.args.factor=3"
    assert verdict(judge(TIRX, *words, name="kernel.py:doubling"))[0] == "wrong"


@pytest.mark.slow
def test_an_exported_tvm_module_is_judged_and_replayed_without_its_file(cli, quick, task_file):
    pytest.importorskip("tvm_ffi")
    exports = "import tvm\ntvm.compile(tvm.IRModule({'main': run}), 'llvm').export_library('k.so')"
    Path("export.py").write_text(TIRX + exports)
    subprocess.run([sys.executable, "export.py"], check=True)
    done = quick(*task_file(), "incumbent=none", "candidate=k.so")
    Path("k.so").unlink()
    assert verdict(done) == verdict(cli("replay", done.run["run_id"], "--json")) == ("ok", "")


@pytest.mark.slow
def test_an_extension_is_built_and_a_mistake_gets_the_compilers_message(judge):
    Path("factor.h").write_text("constexpr int FACTOR = 2;\n")
    text = '#include "factor.h"\nat::Tensor run(at::Tensor x) { return x * FACTOR; }\n'
    done = judge(text, name="my kernel.cpp")
    assert verdict(done) == ("ok", "")
    spec = json.loads((artifacts_of(done.run) / "spec.json").read_text())
    assert set(spec["candidate"]["texts"]) == {"my kernel.cpp", "factor.h"}
    status, reason = verdict(judge("// PYBIND11_MODULE\nint run() { return oops; }", name="k.cpp"))
    assert (status, "kernel.cpp:2" in reason, "oops" in reason) == ("failed", True, True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu, id="gpu")])
@pytest.mark.parametrize(
    "words",
    [
        "task=rmsnorm task.shape={rows:3,cols:20001} task.dtype=fp16",
        "task=softmax task.shape={rows:3,cols:20001} task.dtype=fp32",
        "task=cross_entropy task.shape={rows:3,vocab:9001} task.dtype=fp32",
        "task=topk task.shape={rows:1,cols:1001,k:3} task.dtype=bf16",
        "task=topk task.shape={rows:1,cols:7,k:2} task.dtype=fp32",
    ],
)
@pytest.mark.slow
def test_challengers_are_right_at_ragged_shapes(quick, words, device):
    done = quick(*words.split(), f"hardware={device}", "incumbent=none", "candidate=challenger")
    assert verdict(done) == ("ok", "")


@pytest.mark.gpu
def test_a_cuda_file_is_built_and_timed_and_may_use_hoppers_own_instructions(judge):
    import torch

    text = (ROOT / "examples/kernels/scale.cu").read_text()
    if torch.cuda.get_device_capability() == (9, 0):
        text += '__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }\n'
    done = judge(text, "hardware=auto", name="k.cu")
    assert (verdict(done), done.run["metrics"]["candidate.kernels"]) == (("ok", ""), 1)


@pytest.mark.gpu
def test_a_large_reference_reads_the_same_as_its_own_candidate(judge):
    words = "hardware=auto", "incumbent=eager", f"task.shape.n={2**26}", "timer.max_s=1"
    speedup = judge("run = lambda x: x * 2", *words).run["metrics"]["candidate.speedup"]
    assert speedup == pytest.approx(1, abs=0.02)


@pytest.mark.gpu
def test_a_candidate_that_faults_the_gpu_harms_no_later_one(judge):
    faults = "import torch\ndef run(x): return x[torch.full_like(x, 10**9, dtype=torch.long)]"
    assert verdict(judge(faults, "hardware=auto"))[0] == "failed"
    expandable = "env.vars.PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    assert verdict(judge(RIGHT, "hardware=auto", expandable)) == ("ok", "")


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "name"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_a_tirx_gemm_is_checked_timed_and_gated(cli, dtype, name):
    pytest.importorskip("tvm")
    # The kernel takes milliseconds, which is more than other tests on the GPU add to the library.
    words = "task=gemm", "task.shape={m:8192,n:4096,k:1024}", f"task.dtype={dtype}", "timer=loop"
    path = f"candidate.path={ROOT / 'examples/kernels/tirx_gemm.py'}:gemm"
    kernel = path, "candidate.factory=true", f"candidate.args.dtype={name}"
    done = cli(*words, *kernel, "incumbent=library", "gate=incumbent", "--json")
    # It uses no matrix instructions.
    assert (verdict(done), done.run["tags"]["gate"], done.status) == (("ok", ""), "fail", 1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["softmax", "gemm", "attention"])
def test_checking_takes_at_most_a_gigabyte_beyond_the_tensors(judge, name):
    text = (ROOT / f"harness/engine/tasks/catalogue/{name}.py").read_text()
    notes = """
DTYPE, _slices = "bf16", slices
def slices(*inputs):
    yield from _slices(*inputs)
    held = sum(each.nbytes for each in inputs if torch.is_tensor(each))
    open("beyond", "w").write(str(torch.cuda.max_memory_allocated() - held))
"""
    done = judge(text + "run = library", "hardware=auto", task=text + notes)
    print(name, Path("beyond").read_text())
    assert (verdict(done), int(Path("beyond").read_text()) <= 1e9) == (("ok", ""), True)
