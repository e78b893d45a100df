"""The code that is copied into an extracted file, and the rewritten sources that it takes."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness.pipeline.extract import _parameters_of_prepare
from tests.kit import QUICK


@pytest.mark.parametrize(
    ("source", "parameters"),
    [
        ("def prepare( device ) -> object:\n    pass", ["device"]),
        ("# def prepare(device):\ndef prepare(device, c0):\n    pass", ["device", "c0"]),
        ("def prepare(device, *, table):\n    pass", ["device", "table"]),
        ("def prepare(device):", None),
        ("", None),
    ],
)
def test_a_set_ups_parameters_are_read_from_its_syntax(source, parameters):
    assert _parameters_of_prepare(source) == parameters


@pytest.mark.slow
def test_the_copied_code_leaves_the_tasks_names_and_its_autograd_mode_alone(cli):
    Path("task.py").write_text(
        "import torch\n"
        "SHAPE, DTYPE, time, statistics = {'n': 64}, 'fp32', 2, 3\n"
        "def make_inputs(*, n, dtype, device):\n"
        "    return [torch.randn(n, dtype=dtype, device=device)]\n"
        "def reference(x):\n"
        "    assert not torch.is_grad_enabled()\n"
        "    return x * time * statistics\n"
    )
    named = "task.library=lambda x: x * 6", "incumbent=[eager,library]"
    assert cli("task=file", "task.path=task.py", *QUICK, *named).status == 0
    assert cli("extract", "latest", "--out", "bug.py").status == 0
    printed = subprocess.check_output([sys.executable, "bug.py"], text=True).splitlines()[1:]
    assert sorted(line.split()[0] for line in printed) == ["eager", "library"]
    assert cli("task=file", "task.path=bug.py", *QUICK).status == 0
