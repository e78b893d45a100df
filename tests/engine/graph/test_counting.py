"""Counts against arithmetic. Inputs are meta tensors of bf16 unless a test says otherwise."""

import dataclasses
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from harness.core.request import TaskRequest
from harness.engine.placing import placed_on
from harness.engine.tasks.catalogue import builtin_sources
from harness.engine.tasks.declared_work import declared_work
from harness.engine.tasks.loading import tasks_of
from tests.engine.graph.counts import count_work

META = torch.device("meta")


def t(*sizes, dtype=torch.bfloat16):
    return torch.empty(sizes, dtype=dtype, device=META)


def count(reference, *inputs, device=META):
    with torch.no_grad(), placed_on(device):
        return count_work(reference, inputs, has_tf32=True)


def work(reference, *inputs):
    return count(reference, *inputs).work


ATTENTION = {"batch": 2, "heads": 8, "kv_heads": 2, "seq": 48, "seq_kv": 48, "head_dim": 16}


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "for_each_row"),
    [
        ("gemm", {"m": 32, "n": 48, "k": 80}, "bf16", 0),
        ("gemm", {"m": 32, "n": 48, "k": 80}, "fp8", 0),
        ("gemm", {"m": 32, "n": 48, "k": 80}, "int8", 0),
        ("gemm", {"m": 32, "n": 48, "k": 80}, "fp64", 0),
        ("softmax", {"rows": 7, "cols": 33}, "fp16", 0),
        ("swiglu", {"rows": 7, "cols": 33}, "bf16", 0),
        ("topk", {"rows": 7, "cols": 33, "k": 5}, "bf16", 0),
        # The formulas leave out what is done once a row: add and rsqrt, and picking the target.
        ("rmsnorm", {"rows": 7, "cols": 33}, "bf16", 2),
        ("cross_entropy", {"rows": 7, "vocab": 33}, "bf16", 1),
        ("attention", ATTENTION | {"causal": False}, "bf16", 0),
        ("attention", ATTENTION | {"causal": True}, "bf16", 0),
        ("attention", ATTENTION | {"causal": True, "seq": 5}, "fp16", 0),
        ("attention", ATTENTION | {"causal": True, "seq": 2**15, "seq_kv": 2**15}, "bf16", 0),
    ],
)
def test_counts_equal_the_built_in_formulas(name, shape, dtype, for_each_row):
    [task] = tasks_of(builtin_sources(name), TaskRequest(), Path())
    inputs = task.inputs(shape, dtype, META, 0)
    declared = declared_work(task.work(**shape, dtype=inputs[0].dtype), dtype, tf32=False)
    counted = work(task.reference, *inputs)
    assert (counted.matrix_flops, counted.bytes) == (declared.matrix_flops, declared.bytes)
    assert counted.vector_flops == declared.vector_flops + for_each_row * shape.get("rows", 0)
    assert not counted.estimated
    if name == "attention" and shape["seq"] == shape["seq_kv"]:
        assert work(task.library, *inputs) == dataclasses.replace(declared, serial_products=1)


@pytest.mark.parametrize(
    ("reference", "inputs", "flops", "elements"),
    [
        (torch.matmul, [t(5, 2, 3), t(3, 7)], 2 * 5 * 2 * 3 * 7, 30 + 21 + 70),
        (torch.matmul, [t(5, 1, 2, 3), t(4, 3, 7)], 2 * 20 * 42, 30 + 84 + 280),
        (torch.mv, [t(4, 3), t(3)], 24, 12 + 3 + 4),
        (lambda a, b: torch.einsum("bij,bkj->bik", a, b), [t(2, 3, 4), t(2, 5, 4)], 240, 94),
        (F.linear, [t(6, 4), t(5, 4), t(5)], 240, 24 + 20 + 5 + 30),
        # 2·8·6·6 outputs, each from 2 channels and 3·3 taps.
        (lambda x, w: F.conv2d(x, w, groups=2), [t(2, 4, 8, 8), t(8, 2, 3, 3)], 576 * 36, 1232),
        # A stride of 4 with 2 taps reads half of the input.
        (lambda x, w: F.conv1d(x, w, stride=4), [t(1, 3, 16), t(5, 3, 2)], 20 * 12, 24 + 30 + 20),
        # 3·10 inputs, each to 5 channels and 4 taps.
        (F.conv_transpose1d, [t(1, 3, 10), t(3, 5, 4)], 30 * 40, 30 + 60 + 65),
    ],
)
def test_matrix_work(reference, inputs, flops, elements):
    counted = work(reference, *inputs)
    assert (counted.matrix_flops, counted.bytes) == ({"bf16": flops}, 2 * elements)


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers_and_their_weights(kind, gates):
    with META:
        layer = getattr(torch.nn, kind)(6, 8, num_layers=2, batch_first=True)
    counted = work(lambda layer, x: layer(x)[0], layer, t(3, 1000, 6, dtype=torch.float32))
    weights = gates * 8 * ((6 + 8) + (8 + 8))
    assert counted.matrix_flops == {"tf32": 2 * 3000 * weights}
    assert counted.bytes == 4 * (3000 * 6 + 3000 * 8 + weights + 4 * gates * 8)


@pytest.mark.parametrize(
    ("reference", "inputs", "elements"),
    [
        (lambda x: x[:, :4] * 2, [t(10, 100)], 40 + 40),
        (lambda x: x[1:] - x[:-1], [t(100)], 100 + 99),
        (lambda x: x + x.T, [t(8, 8)], 64 + 64),
        (lambda x, b: x + b.expand(10, 100), [t(10, 100), t(100)], 1000 + 100 + 1000),
        (lambda x, unused: (unused * 2, x * 2)[1], [t(10), t(500)], 10 + 10),
        (lambda x: (x.T, x.sum()), [t(10, 10)], 100 + 1),
        (torch.zeros_like, [t(10)], 10),
        (lambda x: x.mul_(2), [t(100)], 100 + 100),
        (lambda cache, new: cache[5:7].copy_(new), [t(100, 8), t(2, 8)], 16 + 16),
        # An int64 index takes as much as four elements.
        (lambda c, at, new: c.index_copy_(0, at, new), [t(100, 8), t(2, dtype=int), t(2, 8)], 40),
        (lambda table, at: F.embedding(at, table), [t(1000, 8), t(3, dtype=int)], 24 + 12 + 24),
        (lambda table, at: table.float()[at].bfloat16(), [t(1000, 8), t(3, dtype=int)], 60),
        (
            lambda grad, x: torch.ops.aten.avg_pool2d_backward(grad, x, [2], [], [0], 0, 1, None),
            [t(1, 4, 4), t(1, 8, 8)],
            16 + 64,
        ),
        (
            lambda grad, x, at: torch.ops.aten.nll_loss_backward(grad, x, at, None, 1, -100, grad),
            [t(), t(3, 100), t(3, dtype=int)],
            1 + 12 + 300,
        ),
    ],
)
def test_least_bytes(reference, inputs, elements):
    assert work(reference, *inputs).bytes == 2 * elements


def test_vector_work():
    assert work(lambda x: (x * 2 + 1).sum(-1), t(10, 30)).vector_flops == 3 * 300
    assert work(lambda x: F.max_pool2d(x, 3, 1), t(1, 2, 6, 6)).vector_flops == 2 * 16 * 9


@pytest.mark.parametrize(
    ("reference", "dtypes", "precision"),
    [
        (lambda a, b: a.float() @ b.float(), [torch.float16] * 2, "fp16"),
        (lambda a, b: a.bfloat16() @ b.bfloat16(), [torch.float32] * 2, "bf16"),
        (lambda a, b: a @ b.to(a.dtype), [torch.bfloat16, torch.int8], "bf16"),
        (lambda a, b: a @ b, [torch.float32] * 2, "fp32"),
        (lambda a, b: F.conv1d(a, b[..., None]), [torch.float32] * 2, "tf32"),
    ],
)
def test_matrix_work_has_the_precision_that_a_kernel_may_use(reference, dtypes, precision):
    assert list(work(reference, *(t(8, 8, dtype=each) for each in dtypes)).matrix_flops) == [
        precision
    ]


def window(n):
    at = torch.arange(n)
    return (at[:, None] - at).abs() <= 1


@pytest.mark.parametrize(
    "masked",
    [
        lambda scores: scores.masked_fill_(~window(10), -1e9),
        lambda scores: torch.where(window(10), scores, float("-inf")),
        lambda scores: scores + torch.zeros(10, 10).masked_fill(~window(10), -torch.inf).bfloat16(),
    ],
)
def test_a_mask_that_the_reference_builds_is_worked_out(masked):
    counted = work(lambda q, k, v: masked(q @ k.mT).softmax(-1) @ v, *[t(3, 10, 4) for _ in "qkv"])
    assert counted.matrix_flops == {"bf16": 3 * 28 * 4 * 4}


def test_what_depends_on_the_data_is_an_estimate_until_there_is_data():
    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask)

    assert count(attend, t(1, 1, 10, 4), t(10, 10, dtype=torch.bool)).needs_data
    cpu = torch.device("cpu")
    real = count(attend, torch.ones(1, 1, 10, 4), window(10), device=cpu)
    assert real.work.matrix_flops == {"fp32": 28 * 4 * 4}
    assert work(lambda table, at: table[at], t(10, 8), t(6, dtype=int)).estimated
    picked = count(
        lambda table, at: table[at], torch.ones(10, 8), torch.tensor([1, 1, 2]), device=cpu
    )
    assert picked.work.bytes == 2 * 32 + 24 + 3 * 32
