import json
import struct
from pathlib import Path

import pytest

from tests.kit import write_grader

PROBLEM = """\
import torch
from torch import nn
class Model(nn.Module):
    def __init__(self, features, width):
        super().__init__()
        self.linear = nn.Linear(features, width)
    def forward(self, x):
        return self.linear(x)
batch, features = 2 * 8, 32
width = unused = 64
input_shape = (batch, features)
def get_inputs():
    return [torch.rand(*input_shape).cuda()]
def get_init_inputs():
    return [features, width]
"""
DEFINITION = {
    "name": "scaled_rows",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 16},
        "cols": {"type": "expr", "expression": "2 * half"},
    },
    "constraints": ["rows % 2 == 0", "x.isfinite().all()"],
    "inputs": {
        "x": {"shape": ["rows", "cols"], "dtype": "float16"},
        "scale": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "cols"], "dtype": "float16"}},
    "reference": "def run(x, scale):\n    return x * scale",
}
ATTENTION = """
GRADER_SHAPES = [(2, 32, 4, 2, 16)]
def canonical_work(B, S, H, KV, D):
    return 4 * B * H * D * S * (S + 1) // 2
def _mk(B, S, H, KV, D, seed):
    return [torch.randn(B, S, heads, D, device="cuda").bfloat16() for heads in (H, KV, KV)]
def _ref(q, k, v):
    k, v = (each.float().repeat_interleave(2, 2) for each in (k, v))
    scores = torch.einsum("bshd,bthd->bhst", q.float(), k) / math.sqrt(q.shape[-1])
    seen = torch.ones(scores.shape[-2:], device=q.device).tril().bool()
    return torch.einsum("bhst,bthd->bshd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v)
"""


def file(path, *more):
    return "task=file", f"task.path={path}", *more


def write_definition(folder="scaled", definition=DEFINITION, x=None, **saving):
    inputs = {"x": x or {"type": "random"}, "scale": {"type": "scalar", "value": 0.5}}
    lines = [json.dumps({"axes": {"rows": rows}, "inputs": inputs}) for rows in (2, 8, 4)]
    Path(folder).mkdir()
    Path(folder, "definition.json").write_text(json.dumps(definition, indent=1), **saving)
    Path(folder, "workload.jsonl").write_text("\n \n".join(lines) + "\n\n", **saving)
    return folder


def test_a_grader_is_measured_at_its_largest_shape_without_running_its_script(cli, quick):
    run = quick(*file(write_grader("norm") / "tests/verify_env.py"), "timer.max_s=2").run
    assert run["params"].items() >= {"task": "norm", "dtype": "bf16", "shape.rows": "32"}.items()
    assert (run["metrics"]["bytes"], run["metrics"]["flops"]) == (4 * 32 * 4096, 5 * 32 * 4096)
    assert "warnings" not in run["tags"]
    Path("norm/tests/verify_env.py").unlink()
    assert cli("replay", run["run_id"], "--json").run["params"] == run["params"]


def test_all_shapes_and_a_folder_are_sweeps(quick):
    write_grader("set/a"), write_grader("set/_skipped"), write_definition("set/b")
    Path("set/c.py").write_text(PROBLEM)
    Path("set/helpers.py").write_text("raise SystemExit")
    runs = quick(*file("set", "task.shapes=all", "hardware=b200")).lines
    assert [(run["params"]["task"], run["params"].get("shape.rows")) for run in runs] == [
        *(("a", rows) for rows in ("8", "32", "16")),
        *(("b", rows) for rows in ("2", "8", "4")),
        ("c", None),
    ]
    assert len({run["tags"]["sweep"] for run in runs}) == 1


@pytest.mark.parametrize(
    ("unit", "more", "words", "expected"),
    [
        ("TFLOP/s", "", [], "flops"),
        ("points", "", [], "flops"),
        ("GB/s", "UNIT = 'TFLOP/s'\n", [], "flops"),
        (
            "TFLOP/s",
            "# GB/s\ndef canonical_work(rows, cols): return 4 * rows * cols\n",
            [],
            "bytes",
        ),
        (
            "GB/s",
            "# TFLOP/s\ndef canonical_work(rows, cols): return 6 * rows * cols\n",
            [],
            "flops",
        ),
        ("GB/s", "", ["task.unit=flops"], "flops"),
    ],
)
def test_a_graders_unit(trial, unit, more, words, expected):
    run = trial(*file(write_grader("g", unit=unit, more=more), "hardware=b200", *words))
    assert run.tags["unit"] == expected


def test_a_grader_that_bends_the_convention(quick):
    more = """
EPS = 0.25
def _mk(rows):
    return ({"x": torch.ones(rows, 4096)},), torch.ones(4096)
def slow(nested, weight, eps, cols, *, gain):
    assert (eps, cols, gain) == (0.25, 4096, 3)
    return nested[0]["x"] * weight
"""
    words = file(write_grader("g", more=more), "task.reference=slow")
    run = quick(*words, "task.args=[EPS,gain=3]").run
    assert (run["tags"]["status"], run["params"]["dtype"]) == ("ok", "fp32")
    assert "declares 5.24e+05 bytes, but 1.06e+06 were counted" in run["tags"]["warnings"]
    assert quick(*words).refused("also takes eps", "task.args")


def test_a_grader_without_work_is_counted_unless_its_floor_is_given(trial):
    path = write_grader("mega") / "tests/verify_env.py"
    path.write_text(path.read_text().replace("canonical_work", "latency_model"))
    run = trial(*file("mega"))
    assert (run.tags["work"], run.metrics["bytes"]) == ("counted", 2 * 2 * 32 * 4096)
    run = trial(*file("mega", "task.floor_us=50"))
    assert run.headroom == pytest.approx(run.time_us / 50)


def test_a_graders_inner_tuple_goes_to_the_reference(trial):
    more = """
def _mk(rows, cols, seed):
    return torch.zeros(1), torch.zeros(1), (*torch.ones(3, rows, cols), 2.0)
def _ref(a, b, c, scale):
    assert scale == 2.0
    return (a + b + c) * scale
"""
    assert trial(*file(write_grader("nested", more=more))).time_us


@pytest.mark.parametrize(
    "taking", ["torch.autograd.grad(x.square().sum(), x)", "x.square().sum().backward() or x.grad"]
)
def test_a_reference_may_take_a_gradient(trial, taking):
    more = f"def _ref(x):\n    x = x.detach().float().requires_grad_()\n    return {taking}\n"
    assert trial(*file(write_grader("gradient", more=more))).time_us


def test_a_distributed_grader_is_projected_on_its_link(quick):
    run = quick(*file(write_grader("dist-gather"), "hardware.link_gbps=4")).run
    assert (run["tags"]["status"], run["tags"]["bound"]) == ("projected", "link")
    assert run["metrics"]["floor_us"] == pytest.approx(4 * 32 * 4096 / 4e3)


@pytest.mark.slow
def test_a_kernelbench_problem_has_weights_and_sizes_that_can_be_set(quick):
    Path("1_Linear.py").write_text(PROBLEM)
    words = file("1_Linear.py", "task.shape.batch=4", "incumbent=[eager,library,compile]")
    run = quick(*words).run
    assert (run["params"]["task"], run["params"]["shape.width"]) == ("1_Linear", "64")
    assert run["metrics"]["bytes"] == 4 * (4 * 32 + 32 * 64 + 64 + 4 * 64)
    assert {run["tags"][f"{name}.status"] for name in ("eager", "library", "compile")} == {"ok"}
    assert quick(*file("1_Linear.py", "task.dtype=bf16")).run["metrics"]["bytes"] == 2 * 3648


def test_a_definition_reads_the_same_however_it_was_saved(cli, quick):
    clean = quick(*file(write_definition())).run
    saved = quick(*file(write_definition("tâche 1", encoding="utf-8-sig", newline="\r\n"))).run
    for run in (clean, saved):
        assert (run["params"]["dtype"], run["metrics"]["bytes"]) == ("fp16", 2 * 2 * 8 * 32)
    assert quick(*file("scaled", "task.shape.rows=3")).refused("breaks rows % 2 == 0")
    assert quick(*file("scaled", "task.dtype=bf16")).refused("fixes its inputs as fp16")
    Path("scaled/workload.jsonl").write_text('\n{"axes": {"rows": 2},}\n')
    assert quick(*file("scaled")).refused("workload.jsonl, line 2", "expected JSON")
    assert cli("replay", clean["run_id"], "--json").run["params"] == clean["params"]


def test_a_definitions_inputs_go_by_name_and_its_sizes_are_whole(quick):
    resaved = json.loads(json.dumps(DEFINITION, sort_keys=True).replace("16}", "16.0}"))
    resaved["reference"] = "def run(x, scale): return x.mul(scale)"
    assert quick(*file(write_definition(definition=resaved))).run["metrics"]["bytes"] == 1024
    Path("scaled/workload.jsonl").write_text('{"axes": {"rows": 2.5}}')
    assert quick(*file("scaled")).refused("line 1", "whole number for rows")


@pytest.mark.parametrize(("classes", "call"), [(8, "cross_entropy(none)"), (99, None)])
def test_cross_entropy_is_tried_only_on_valid_classes(trial, task_file, classes, call):
    more = f"""
work = None
def make_inputs(n, *, dtype, device): return torch.randn(n, 8), torch.randint({classes}, (n,))
def reference(x, at): return -x.log_softmax(1).gather(1, at[:, None] % 8)[:, 0]
"""
    assert trial(*task_file(more), "incumbent=[eager,library]").tags.get("library.call") == call


def test_flashinfer_traces_with_stored_tensors(quick):
    stored = {"type": "safetensors", "path": "blob/x.safetensors", "tensor_key": "x"}
    inputs = {"x": stored, "scale": {"type": "scalar", "value": 2}}
    texts = {
        "definitions/op/rows.json": DEFINITION
        | {"reference": "def run(x, scale): return x[x > 0]"},
        "workloads/op/rows.jsonl": {"workload": {"axes": {"rows": 2}, "inputs": inputs}},
    }
    for name, record in texts.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(json.dumps(record))
    assert quick(*file("definitions/op/rows.json")).refused("blob/x.safetensors")
    header = json.dumps(
        {"x": {"dtype": "F16", "shape": [2, 32], "data_offsets": [0, 128]}}
    ).encode()
    Path("blob").mkdir()
    data = struct.pack("<64e", *[1] * 5, *[0] * 59)
    Path("blob/x.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)
    run = quick(*file("definitions/op/rows.json")).run
    assert (run["metrics"]["bytes"], run["tags"]["work"]) == (128 + 10, "counted_on_data")
    assert "estimated_work" in run["tags"]["caveats"]


def test_an_expression(cli, quick):
    words = "task=expr", "task.expr=torch.matmul(A, B)", "task.inputs={A:[m,64],B:[64,32]}"
    runs = quick("-m", *words, "task.shape.m=8,16").lines
    assert [run["metrics"]["flops"] for run in runs] == [2 * m * 64 * 32 for m in (8, 16)]
    assert cli("replay", runs[0]["run_id"]).status == 0
    assert quick(*words).refused("task.inputs.A holds 'm'")
    assert quick(*words, "task.shape.m=0").refused("above zero")
    assert quick(*words, "task.shape.m=1", "task.expr=A @").refused("not a Python expression")
    assert quick(*words, "task.shape.m=1", "task.expr=A @ C").refused("'C' is not defined")


def test_a_file_in_no_known_format_says_what_was_expected(quick):
    Path("notes.py").write_text("x = 1\n")
    assert quick(*file("notes.py")).refused("notes.py", "GRADER_SHAPES", "make_inputs")
    assert quick(*file(write_grader("g", more="def (\n"))).refused("verify_env.py, line 18")


def test_the_library_call_of_an_fp32_attention_spec_is_found(trial):
    run = trial(*file(write_grader("a", unit="TFLOP/s", more=ATTENTION), "incumbent=library"))
    assert run.tags["library.call"] == "scaled_dot_product_attention(positions first, causal)"
    assert run.metrics["bytes"] == 2 * 32 * 16 * ((4 + 2 + 2) * 2 + 4 * 4)
    assert "warnings" not in run.tags


@pytest.mark.parametrize(
    ("expression", "inputs", "call"),
    [
        ("(a.float().T @ b.float()).to(a.dtype)", "a:[32,32],b:[32,32]", "a.mT @ b"),
        ("x.exp() / x.exp().sum(0)", "x:[16,16]", "softmax(x, -2)"),
        ("x * (x * x).mean(-1, True).rsqrt() * w", "x:[4,64],w:[64]", "rms_norm(eps=0)"),
        ("(a @ b).relu()", "a:[32,32],b:[32,32]", None),
    ],
)
def test_only_a_library_call_that_matches_is_admitted(trial, expression, inputs, call):
    words = "task=expr", f"task.expr={expression}", f"task.inputs={{{inputs}}}"
    tags = trial(*words, "incumbent=[eager,library]").tags
    assert (tags.get("library.call"), tags["library.status"]) == (call, "ok" if call else "skipped")


def test_a_library_call_that_the_user_names_is_checked(quick):
    words = file(write_grader("g"), "incumbent=[eager,library]")
    for dim, status in ((-1, "ok"), (0, "wrong")):
        run = quick(*words, f"task.library=lambda x: F.softmax(x, {dim})").run
        assert run["tags"]["library.status"] == status
    assert quick(*words, "task.library=nothing").refused("task.library=nothing")


@pytest.mark.parametrize(("floor_us", "status"), [(1e6, "skipped"), (0.001, "ok")])
def test_quick_stops_only_at_t4(trial, task_file, floor_us, status):
    more = "def library(x): return x + x\n"
    words = "incumbent=quick", "incumbent.names=[library,eager]", f"task.floor_us={floor_us}"
    tags = trial(*task_file(more), *words).tags
    assert (tags["library.status"], tags["eager.status"]) == ("ok", status)
