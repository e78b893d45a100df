"""Operators and masks that a plain count gets wrong, as tasks, against arithmetic."""

import pytest

from tests.inline import spec_for

HEAD = """
import torch, torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch import arange, randint, randperm
DTYPE = "{dtype}"
def make_inputs(*, dtype, device):
    def r(*sizes):
        return torch.randn(sizes, dtype=dtype)
    return {inputs},
def reference(*x):
    return {body}
def attend(q, k, v, seen):
    return (q @ k.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ v
def near(b, h, i, j):
    return (i >= j) & (i - j < 8)
"""
QKV = "r(1, 2, 128, 16), r(1, 2, 128, 16), r(1, 2, 128, 16)"
NEAR_PAIRS = 128 * 8 - 28


@pytest.fixture
def spec(tmp_path):
    def described(inputs, body, dtype="bf16", card="hardware=h100_sxm"):
        path = tmp_path / "counted.py"
        path.write_text(HEAD.format(inputs=inputs, body=body, dtype=dtype))
        return spec_for(["task=file", f"task.path={path}", card], tmp_path)

    return described


@pytest.mark.parametrize(
    ("inputs", "body", "dtype", "flops"),
    [
        (
            "r(8, 4), r(8, 4)",
            "attend(x[0], x[1], x[1], (arange(99) < 91)[-12:-4])",
            "bf16",
            32 * 16,
        ),
        (
            QKV,
            "attend(*x, near(0, 0, arange(128)[:, None], arange(128)))",
            "bf16",
            128 * NEAR_PAIRS,
        ),
        (
            QKV,
            "flex_attention(*x, block_mask=create_block_mask(near, 1, 1, 128, 128, x[0].device))",
            "bf16",
            128 * NEAR_PAIRS,
        ),
        ("torch.complex(r(8, 8), r(8, 8))", "x[0] @ x[0]", "fp32", 8 * 8**3),
        ("r(30, 30)", "torch.geqrf(*x)", "fp32", 4 * 30**3 // 3),
        ("r(30, 30)", "torch.linalg.cholesky_ex(*x)[0]", "fp32", 30**3 // 3),
        ("r(30, 30), r(30, 5)", "torch.linalg.solve(*x)", "fp32", 2 * 30**3 // 3 + 2 * 900 * 5),
        ("r(5, 3), r(5, 4), r(7, 3, 4)", "F.bilinear(*x)", "fp32", 2 * 5 * 7 * 3 * 4),
        (
            "r(64, 32), r(4, 32, 16), arange(16, 65, 16).int()",
            "torch._grouped_mm(*x)",
            "bf16",
            2 * 64 * 32 * 16,
        ),
        (
            "arange(0, 33, 2), arange(32) % 16, r(32), r(16, 8)",
            "torch.sparse_csr_tensor(*x[:3], (16, 16), check_invariants=True) @ x[3]",
            "fp32",
            2 * 32 * 8,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_matrix_flops(spec, inputs, body, dtype, flops):
    assert sum(spec(inputs, body, dtype).work.matrix_flops.values()) == flops


@pytest.mark.parametrize(
    ("inputs", "body", "least"),
    [
        # 16 of 4,096 keys and values are seen.
        ("r(1, 8), r(4096, 8), r(4096, 8)", "attend(*x, arange(4096) >= 4080)", 2 * 8 * (2 + 32)),
        ("randint(9999, (4, 5)), r(9999, 8)", "F.embedding_bag(*x)", 20 * 8 + 2 * 8 * (20 + 4)),
        (
            # Of 8 pages of 4 tokens, 3 + 16 tokens are live.
            "r(2, 1, 8), r(9, 4, 8), r(9, 4, 8), randperm(8).view(2, 4), torch.tensor([[3], [16]])",
            "attend(x[0], *(e[x[3]].flatten(1, 2) for e in x[1:3]), arange(16) < x[4][:, None])",
            2 * 8 * (2 * 2 + 2 * 19) + 8 * 8 + 2 * 8,
        ),
        ("r(2**30)", "x[0].cumsum(0)", 4 * 2**30),
    ],
)
def test_least_bytes(spec, inputs, body, least):
    assert spec(inputs, body).work.bytes == least


def test_an_fft_is_5_n_log_n(spec):
    found = spec("torch.complex(r(3, 1024), r(3, 1024))", "torch.fft.fft(*x)", "fp32")
    assert (found.work.vector_flops, found.work.estimated) == (5 * 3 * 1024 * 10, False)


def test_an_operator_without_a_rule_is_named(spec):
    found = spec("r(1, 1, 4, 4), r(1, 4, 4, 2)", "F.grid_sample(*x, align_corners=True)", "fp32")
    assert found.work.estimated
    assert "grid_sampler_2d" in found.warnings[-1]


def test_a_recurrent_layer_is_a_chain(spec):
    assert (
        spec("torch.nn.LSTM(4, 4), r(300, 2, 4)", "x[0](x[1])[0]", "fp32").work.serial_products
        == 300
    )


def test_a_task_that_cannot_be_recorded_is_timed(trial, task_file):
    more = """
del work
def reference(x):
    if torch._C._len_torch_dispatch_stack():
        raise KeyError("watched")
    return x * 2
"""
    run = trial(*task_file(more))
    assert run.time_us
    assert run.metrics["bytes"] == 2 * 4 * 1024
    assert "estimated_work" in run.caveats
