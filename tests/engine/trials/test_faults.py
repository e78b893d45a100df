"""A wrong candidate is told where it is wrong, and what the wrong elements have in common."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness.engine.checking.places import place_of
from tests.kit import ROOT

MATRIX = """
def make_inputs(n, *, dtype, device):
    return (torch.randn(64, 128, dtype=dtype, device=device) + 5,)
"""
SLICED = (
    MATRIX
    + "def slices(x): return ((slice(i, i + 16), (x[i : i + 16],)) for i in (0, 16, 32, 48))\n"
)
DEVICES = ["cpu", pytest.param("auto", marks=pytest.mark.gpu, id="gpu")]


def kernel(*lines):
    return "import torch\ndef run(x):\n    y = x * 2\n    " + "\n    ".join([*lines, "return y\n"])


@pytest.mark.parametrize(
    ("change", "where", "pct"),
    [
        ("y *= 1.012", "Every element is 1.012 times too large.", 100),
        ("y -= 0.25", "Every element is 0.25 too low.", 100),
        ("y += x[0]", "Every element is off by an offset that its column shares.", 100),
        ("y *= x[:, :1]", "Every element is off by a factor that its row shares.", 100),
        ("y[48:] = 0", "Rows 48 to 63: zero (25% of the output).", 25),
        ("y[:, 31::32] /= 2", "Column 31 of every 32: 0.5 times what it should be", 3.125),
        ("y[32:, :64] = torch.nan", "Columns 0 to 63, in rows 32 to 63: NaN", 25),
        ("y = y.T.reshape(64, 128)", "The last two dimensions are transposed.", None),
        ("y[3, 7] = torch.inf", "Element [3, 7]: infinite", 100 / 8192),
    ],
)
def test_the_wrong_elements_are_described(judge, change, where, pct):
    run = judge(kernel(change), task=SLICED).run
    assert run["tags"]["candidate.where"].startswith(where)
    assert "differs" not in run["tags"]["candidate.where"]
    if pct:
        assert run["metrics"]["candidate.wrong_pct"] == pytest.approx(pct)


@pytest.mark.parametrize("device", DEVICES)
def test_what_was_never_written_is_told_from_what_was_written_wrongly(judge, device):
    text = kernel("y = torch.empty_like(x)", "y[:, :96] = x[:, :96] * 3")
    run = judge(text, f"hardware={device}", task=MATRIX).run
    assert run["tags"]["candidate.where"] == (
        "Columns 96 to 127: never written (25% of the output). "
        "Every other element is 1.5 times too large."
    )
    # Three quarters are off by a half, and the rest count as zeros.
    assert run["metrics"]["candidate.error"] == pytest.approx((0.75 / 4 + 0.25) ** 0.5, rel=0.01)


def test_an_answer_that_changes_from_call_to_call_is_called_so(judge):
    text = kernel("y[: len(CALLS) + 1] = 1", "CALLS.append(0)") + "CALLS = []\n"
    assert "differs from call to call" in judge(text, task=MATRIX).run["tags"]["candidate.where"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("words", [(), ("candidate.out_param=true",)])
def test_a_write_past_an_output_is_wrong(judge, device, words):
    text = """
import torch
def run(x, y=None):
    y = torch.empty_like(x) if y is None else y
    y.copy_(x * 2)
    if y.untyped_storage().nbytes() >= y.nbytes + 12:
        y.as_strided((y.numel() + 3,), (1,))[-3:] = 0
    return y
"""
    tags = judge(text, f"hardware={device}", *words).run["tags"]
    assert tags["candidate.status"] == "wrong"
    assert tags["candidate.reason"] == "it writes 3 elements past the end of output 0"


def test_tiles_triangles_and_scattered_rows_are_named():
    wrong = torch.zeros(2, 256, 256, dtype=torch.bool)
    for start in range(0, 256, 64):
        wrong[:, start : start + 64, start : start + 64] = True
    assert place_of(wrong) == "4 of 16 tiles of 64 × 64, from [0, 0]"
    assert place_of(torch.ones(100, 100, dtype=torch.bool).triu(1)).endswith("above the diagonal")
    wrong = torch.zeros(100, 8, dtype=torch.bool)
    wrong[[3, 10, 40, 77, 90]] = True
    assert place_of(wrong) == "5 of 100 rows, from row 3"


def test_an_error_in_a_helper_names_the_helpers_line(judge):
    Path("helper.py").write_text("def twice(x):\n\n    return x * undefined\n")
    reason = judge("from helper import twice\nrun = lambda x: twice(x)\n").run["tags"]
    assert "helper.py, line 3: NameError" in reason["candidate.reason"]


@pytest.mark.slow
def test_a_triton_compile_error_names_the_line_in_the_file(tmp_path):
    (tmp_path / "k.py").write_text(f"""import sys, triton, triton.language as tl
sys.path.insert(0, {str(ROOT)!r})

@triton.jit
def fill(y):
    first = 0
    tl.store(y + tl.arange(0, 3), first)

from triton.backends.compiler import GPUTarget
from harness.engine.trials.judging.failures import failure_of
try:
    source = triton.compiler.ASTSource(fill, {{"y": "*fp32"}})
    triton.compile(source, target=GPUTarget("cuda", 90, 32))
except Exception as error:
    print(failure_of(error)[0])
""")
    said = subprocess.run([sys.executable, "k.py"], capture_output=True, text=True, check=True)
    assert "k.py, line 7: CompilationError" in said.stdout
