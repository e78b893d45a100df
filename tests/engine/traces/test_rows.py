"""A profiler's trace as regions."""

import gzip
import json
import tracemalloc
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from harness.engine.traces import reading, rows
from harness.engine.traces.growing import growing
from harness.engine.traces.rows import regions_in
from harness.system.errors import BadInput
from tests.engine.traces.made import BF16, Made, busy_day

FILE = Path("trace.json")
UNUSED_SPAN = {"ph": "X", "cat": "python_function", "name": "never ended", "ts": 0}


def regions_of(made):
    return {each.region.name: each for each in regions_in(made.save(FILE)).regions}


def times_of(made):
    return {k: (e.region.calls, e.region.traced.time_us) for k, e in regions_of(made).items()}


def call_of(file):
    """Returns the task's reference, with its inputs on the CPU."""
    task = {}
    exec(file.text, task)
    inputs = task["make_inputs"](dtype=None, device="cpu", **task["SHAPE"])
    return task["reference"], inputs


def test_each_kernel_is_in_one_row_and_idle_time_in_none():
    assert times_of(busy_day()) == {
        "mm_1": (2, 300),
        "nccldevkernel_allreduce_sum_bf16_ring_ll_1": (1, 70),
        "memcpy_htod_1": (1, 30),
        "replayed_1": (1, 25),
        "triton_poi_fused_add_1": (1, 20),
        "b_1": (1, 15),
    }
    read = regions_in(FILE)
    assert (read.busy_us, read.span_us) == (460, 500)
    kinds = [each.region.traced.kind for each in read.regions]
    assert kinds[:3] == ["compute", "collective", "copy"]
    assert [bool(each.text) for each in read.regions] == [True] + [False] * 5
    assert "CUDA graph" in read.regions[3].region.why_no_task


def test_a_view_that_torch_does_not_declare_keeps_its_time_and_is_no_task():
    x = torch.randn(64, 8)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as recorded:
        x.unsafe_split(16)[0].relu_()
    recorded.export_chrome_trace(str(FILE))
    files = {each.region.name: each for each in regions_in(FILE).regions}
    assert files["unsafe_split_1"].region.why_no_task == "its result is a view of its input"
    assert any("relu" in each.text for each in files.values())


def test_kernels_that_overlap_keep_their_times_and_are_busy_once():
    made = Made()
    made.run(made.product(8, 8, 8, 100), made.kernel("nccl", 60, delay=-80))
    assert sum(us for _, us in times_of(made).values()) == 160
    assert regions_in(FILE).busy_us == 100


def test_under_autocast_the_inner_call_has_the_dtype_that_ran():
    made = Made()
    wide = [("float", [8, 16]), ("float", [16, 4])]
    arguments = [wide[0], "15", None, None, None, "False", None]
    cast = made.operator("aten::_to_copy", arguments, made.kernel("cast", 2))
    regions = regions_of(made.run(made.operator("aten::mm", wide, cast, made.product(8, 16, 4, 9))))
    assert regions["mm_1"].region.traced.operator == "aten::mm bf16[8,16] bf16[16,4]"
    reference, inputs = call_of(regions["to_copy_1"])
    assert (inputs[0].dtype, reference(*inputs).dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize(("kernel", "is_tf32"), [("xmma_gemm_tf32f32", True), ("sgemm", False)])
def test_a_kernels_name_says_whether_it_used_tf32(kernel, is_tf32):
    made = Made()
    [file] = regions_of(made.run(made.product(8, 8, 8, 5, "float", kernel))).values()
    assert file.region.traced.uses_tf32 is is_tf32


def test_steps_that_differ_only_in_length_share_the_middle_ones_row():
    made = Made()
    steps = (made.product(heads, length, 64, 2) for length in range(100, 111) for heads in (8, 32))
    regions = regions_of(made.run(*steps, made.product(8, 4096, 64, 1)))
    assert [(e.region.calls, e.region.traced.operator) for e in regions.values()] == [
        (11, "aten::mm bf16[8,105] bf16[105,64], for lengths 100 to 110"),
        (11, "aten::mm bf16[32,105] bf16[105,64], for lengths 100 to 110"),
        (1, "aten::mm bf16[8,4096] bf16[4096,64]"),
    ]


@pytest.mark.parametrize("sizes", [(1, 2, 3), (64, 128, 192, 256), (1, 2, 4, 8, 16)])
def test_other_shapes_keep_rows_of_their_own(sizes):
    assert len(growing([f"mm [{size}, 64]" for size in sizes])) == len(sizes)


def test_past_the_most_rows_the_shortest_are_summed(monkeypatch):
    monkeypatch.setattr(rows, "MOST_TRACE_ROWS", 2)
    made = Made()
    times = times_of(made.run(*(made.product(2**n, 8, 8, n) for n in range(1, 6))))
    assert times == {"mm_1": (1, 5), "mm_2": (1, 4), "other_1": (3, 6)}


def test_what_the_trace_lacks_is_said_or_leaves_the_operator_without_a_task():
    made = Made()
    table, heads = (BF16, [100, 8]), (BF16, [1, 2, 16, 8])
    calls = {
        "embedding": [table, ("long int", [40]), "-1", "False", "False"],
        "scaled_dot_product_attention": [*[heads] * 3, ("bool", [16, 16]), "0.", "False"],
        "index": [table, None],
        "nonzero": [table],
        "_softmax": [table, None, "False"],
    }
    made.run(*(made.operator(f"aten::{k}", v, made.kernel("k", 1)) for k, v in calls.items()))
    regions = {name: each.region for name, each in regions_of(made).items()}
    assert regions["embedding_1"].traced.made_up == ("indices",)
    assert regions["attention_1"].traced.made_up == ("a mask",)
    assert "sizes of its argument 'indices'" in regions["index_1"].why_no_task
    assert "depends on values" in regions["nonzero_1"].why_no_task
    assert "value of an argument" in regions["softmax_1"].why_no_task


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("aten::mul", "open('ran', 'w')"),
        ("aten::mul(open('ran', 'w'))", "2"),
        ("aten::__class__", "2"),
    ],
)
def test_no_text_of_a_trace_becomes_code(name, argument):
    made = Made()
    made.run(made.operator(name, [(BF16, [4]), argument], made.kernel("k", 1)))
    [file] = regions_of(made).values()
    assert (file.text, Path("ran").exists()) == ("", False)


def recorded(step, **options):
    step()
    with profile(activities=[ProfilerActivity.CPU], **{"record_shapes": True} | options) as seen:
        step()
    seen.export_chrome_trace(str(FILE))
    return regions_in(FILE).regions


def test_a_training_step_is_rebuilt_with_the_flops_that_torch_counts():
    layers = nn.Conv2d(3, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    layers += nn.Flatten(), nn.Dropout(), nn.Linear(72, 16), nn.LayerNorm(16), nn.GELU()
    model, table = nn.Sequential(*layers), nn.Embedding(50, 16)
    optimiser = torch.optim.AdamW(model.parameters(), foreach=True)
    images, labels = torch.randn(4, 3, 15, 15), torch.arange(4)

    def step():
        hidden = torch.cat([model(images), table(labels) * 0.5], 1)
        F.cross_entropy(hidden.double().softmax(-1).topk(8).values, labels).backward()
        optimiser.step()

    files = recorded(step, with_stack=True)
    regions = {each.region.name: each.region for each in files}
    assert {name for name, each in regions.items() if each.why_no_task} == {
        "optimiser",
        "overhead_1",
    }
    assert (regions["addmm_1"].modules, regions["mm_1"].modules) == ("Linear", "(backward)")
    with FlopCounterMode(display=False) as whole:
        step()
    with FlopCounterMode(display=False) as rebuilt, torch.no_grad():
        for file in (each for each in files if each.text):
            reference, inputs = call_of(file)
            for _ in range(file.region.calls):
                results = reference(*inputs)
            results = results if isinstance(results, tuple) else [results]
            assert all(each.isfinite().all() for each in results), file.region.name
    assert rebuilt.get_total_flops() == whole.get_total_flops() > 0


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_operand_gets_no_dense_floor(layout):
    dense, other = torch.eye(64), torch.randn(64, 8)
    sparse = dense.to_sparse(layout=layout)
    files = recorded(lambda: [torch.mm(each, other) for each in (sparse, dense, dense)])
    regions = [each.region for each in files if "mm" in each.region.name]
    assert {(each.calls, "sparse" in (each.why_no_task or "")) for each in regions} == {
        (1, True),
        (2, False),
    }


@pytest.mark.parametrize(
    "call",
    [
        lambda p: p.multinomial(1),
        torch.bernoulli,
        torch.poisson,
        lambda p: F.binary_cross_entropy(p, p),
    ],
)
def test_an_operator_that_takes_only_probabilities_is_given_them(call):
    chances = torch.rand(8, 50)
    [file] = [each for each in recorded(lambda: call(chances)) if each.text]
    reference, inputs = call_of(file)
    assert reference(*inputs).shape == call(chances).shape


def test_a_factorisation_says_that_its_matrix_is_made_up():
    matrix = torch.eye(8)
    [file] = [each for each in recorded(lambda: torch.linalg.cholesky_ex(matrix)) if each.text]
    assert file.region.traced.made_up == ("the matrix",)


def test_an_operand_keeps_its_strides():
    x = torch.randn(6, 8)
    [file] = [each for each in recorded(lambda: x[:, ::2].T.exp()) if each.text]
    assert call_of(file)[1][0].stride() == (2, 8)


def test_a_trace_without_shapes_says_how_to_record_one():
    with pytest.raises(BadInput, match=r"without shapes.*record_shapes=True"):
        recorded(torch.randn(8).exp, record_shapes=False)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text)["traceEvents"][::-1]).encode(),
        lambda text: text.replace("gemm", "ge\tmm").encode(),
        lambda text: json.dumps([UNUSED_SPAN, *json.loads(text)["traceEvents"]]).encode(),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(saved):
    expected = times_of(made := busy_day())
    FILE.write_bytes(saved(made.text()))
    regions = [each.region for each in regions_in(FILE).regions]
    assert {each.name: (each.calls, each.traced.time_us) for each in regions} == expected


@pytest.mark.parametrize(
    ("spoiled", "said"),
    [
        (lambda text: text[:-200].encode(), "cut short"),
        (lambda text: gzip.compress(text.encode())[:-30], "cannot read"),
        (lambda text: b"", "not JSON"),
        (lambda text: b'{"name": "a config"}', "no operator or kernel"),
        (lambda text: text.replace("1024", '"x"').encode(), "not lists of integers"),
        (lambda text: text.replace('"dur": 100', '"dur": NaN').encode(), "not finite"),
        (lambda text: text.replace('"dur": 100', '"dur": null').encode(), "has no start or no"),
        (lambda text: text.replace('"dur": 100', '"gone": 100').encode(), "has no start or no"),
        (lambda text: b"[" * 10**5, "no trace"),
        (lambda text: gzip.compress(b" " * 2**21), "larger than"),
    ],
)
def test_any_other_file_is_refused_with_the_cause(spoiled, said, monkeypatch):
    monkeypatch.setattr(reading, "MOST_TRACE_BYTES", 2**20)
    FILE.write_bytes(spoiled(busy_day().text()))
    with pytest.raises(BadInput, match=said):
        regions_in(FILE)


def test_reading_takes_a_small_multiple_of_the_file_in_memory(monkeypatch):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 2**16)
    made = Made()
    regions_of(made.run(*[made.product(8, 8, 8, 1)] * 2000))
    tracemalloc.start()
    regions_in(FILE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3.5 * FILE.stat().st_size


def test_an_operator_that_is_given_only_its_output_is_rebuilt_on_the_device():
    made = Made()
    arguments = ["0", "4096", "1", ("long int", [0])]
    made.run(made.operator("aten::arange", arguments, made.kernel("k", 1)))
    reference, _ = call_of(regions_of(made)["arange_1"])
    result = reference(torch.empty(0, device="meta"))
    assert (result.shape, result.device.type) == ((4096,), "meta")
