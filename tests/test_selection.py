"""Which tests each way of calling pytest selects, tried on a folder of three."""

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
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("tests/conftest.py").write_text((ROOT / "tests/selection.py").read_text())
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *words]
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    lines = subprocess.check_output(command, text=True, env=variables).splitlines()
    assert sorted(e.partition("::test_")[2] for e in lines if "::" in e) == selected.split()
