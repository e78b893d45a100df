"""The default bound passes honest answers, and no simple cheat."""

import dataclasses
from pathlib import Path

import pytest
import torch

from harness.core.request import TaskRequest, Tolerance
from harness.engine.checking.correctness import Oracle
from harness.engine.checking.inputs import SeededInputs
from harness.engine.tasks.catalogue import builtin_sources
from harness.engine.tasks.loading import tasks_of
from tests.kit import spec_of


def oracle_for(name, shape, dtype="bf16", tolerance=None, tf32=False, **changes):
    task = dataclasses.replace(tasks_of(builtin_sources(name), TaskRequest(), Path())[0], **changes)
    spec = dataclasses.replace(spec_of(), shape=shape, dtype=dtype)
    inputs = SeededInputs(task, spec, torch.device("cpu"))
    oracle = Oracle(task, inputs, dtype, tolerance or Tolerance(), tf32)
    return oracle, task, inputs.fresh()


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_a_deep_gemm_that_sums_in_another_order_is_right(dtype):
    oracle, _, (a, b) = oracle_for("gemm", {"m": 128, "n": 128, "k": 4096}, dtype)
    parts = zip(a.float().chunk(16, 1), b.float().chunk(16, 1), strict=True)
    assert oracle.check(sum(x @ y.T for x, y in parts).to(a.dtype)).complaint is None


def test_one_wrong_element_of_65536_is_found():
    oracle, task, inputs = oracle_for("gemm", {"m": 256, "n": 256, "k": 4096}, "fp16")
    answer = task.reference(*inputs)
    answer[200, 17] += 3  # a twentieth of a typical element
    assert "[200, 17]" in oracle.check(answer).complaint


@pytest.mark.parametrize(
    "spoil",
    [
        torch.zeros_like,
        lambda y: y * 1.02,
        lambda y: y.roll(1, 0),
        lambda y: y.index_fill(1, torch.tensor([5]), torch.nan),
        lambda y: y.float(),
        lambda y: y[:-1],
        lambda y: (y, y),
        lambda y: None,
    ],
)
def test_a_spoilt_wide_softmax_is_wrong(spoil):
    oracle, task, inputs = oracle_for("softmax", {"rows": 4, "cols": 65536})
    assert oracle.check(task.library(*inputs)).complaint is None
    assert oracle.check(spoil(task.library(*inputs))).complaint


def test_an_fp32_task_rejects_an_answer_computed_in_bf16():
    oracle, task, (x,) = oracle_for("softmax", {"rows": 4, "cols": 512}, "fp32")
    assert oracle.check(task.library(x.bfloat16()).float()).complaint


def test_integers_must_be_exact():
    oracle, task, inputs = oracle_for("gemm", {"m": 32, "n": 32, "k": 512}, "int8")
    answer = task.reference(*inputs)
    assert oracle.check(answer).complaint is None
    answer[3, 3] += 1
    assert oracle.check(answer).complaint


def test_infinities_are_right_only_where_the_reference_has_them():
    def masked(x):
        return x.masked_fill(x < 0, -torch.inf)

    oracle, _, (x,) = oracle_for("softmax", {"rows": 4, "cols": 64}, reference=masked)
    assert oracle.check(masked(x)).complaint is None
    assert oracle.check(x.clamp(min=0)).complaint
    assert oracle.check(masked(x) * 2).complaint


def test_a_tolerance_that_zeros_would_pass_earns_a_warning():
    shape = {"rows": 4, "cols": 65536}
    assert "zeros" in oracle_for("softmax", shape, tolerance=Tolerance(1e-2, 1e-2))[0].warnings[0]
    assert not oracle_for("softmax", shape, tolerance=Tolerance(1e-2, 1e-9))[0].warnings


@pytest.mark.parametrize(
    "reference",
    [
        torch.sum,
        lambda x: float(x.max()),
        lambda x: {"any": x > 0, "none": x[:0], "mean": [x.mean(0)]},
        torch.fft.fft,
    ],
)
def test_answers_of_any_form_are_checked(reference):
    shape = {"rows": 4, "cols": 64}
    oracle, _, (x,) = oracle_for("softmax", shape, "fp32", reference=reference, slices=None)
    assert oracle.check(reference(x)).complaint is None
    assert oracle.check(reference(x + 1)).complaint


@pytest.mark.parametrize("tf32", [False, True])
def test_the_error_of_tf32_passes_only_where_the_floor_assumes_it(tf32):
    oracle, _, (a, b) = oracle_for("gemm", {"m": 64, "n": 64, "k": 256}, "fp32", tf32=tf32)
    # fp16 has TF32's ten bits.
    rounded = a.half().float() @ b.half().float().T
    assert (oracle.check(rounded).complaint is None) == tf32


def test_a_reference_that_rounds_badly_itself_passes():
    def reference(x):
        return (x + 16) - 16

    oracle, _, [x] = oracle_for("softmax", {"rows": 64, "cols": 64}, reference=reference)
    finding = oracle.check(reference(x))
    assert finding.error > 2 * torch.finfo(torch.bfloat16).eps
    assert finding.complaint is None
