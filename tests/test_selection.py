"""Which tests each way of calling pytest selects, tried on a small folder."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kit import ROOT

FILES = {
    "pytest.ini": "[pytest]\ntestpaths = tests\nmarkers =\n slow\n gpu\n integration\n",
    "tests/test_a.py": """
import pytest
def test_plain(): pass
@pytest.mark.slow
def test_slow(): pass
""",
    "tests/servers/test_b.py": """
import pytest
pytestmark = pytest.mark.integration
def test_server(): pass
""",
}


def collected(*words, files=FILES):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("tests/conftest.py").write_text((ROOT / "tests/selection.py").read_text())
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *words]
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    lines = subprocess.check_output(command, text=True, env=variables).splitlines()
    return sorted(line.partition("::test_")[2] for line in lines if "::" in line)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "selected"),
    [
        ([], "plain slow"),
        (["tests", "-m", "not slow"], "plain"),
        (["-m", "integration"], "server"),
        (["tests/servers"], "server"),
        (["tests/servers/test_b.py::test_server", "tests/test_a.py"], "plain server slow"),
    ],
)
def test_integration_tests_run_only_when_they_are_asked_for(words, selected):
    assert collected(*words) == selected.split()


@pytest.mark.slow
def test_asking_for_the_gpus_tests_leaves_none_out():
    both = "import pytest\n@pytest.mark.gpu\n@pytest.mark.integration\ndef test_both(): pass\n"
    assert collected("-m", "gpu", files=FILES | {"tests/test_c.py": both}) == ["both"]
