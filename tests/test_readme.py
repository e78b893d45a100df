"""The README's first steps and the examples run as they are written."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kit import ROOT

pytestmark = [pytest.mark.integration, pytest.mark.slow]

STEPS = (ROOT / "README.md").read_text().partition("## First steps")[2].partition("\n## ")[0]


@pytest.mark.parametrize("command", re.findall(r"^harness .*", STEPS, re.MULTILINE))
def test_a_first_step(cli, command):
    Path("examples").symlink_to(ROOT / "examples")
    done = cli(*shlex.split(command)[1:])
    assert done.status == 0, done.out + done.err
    assert re.search(r"\bT[1-4]\b", done.out)
    assert "candidate_fragile" not in done.out


def test_the_example_of_a_test_passes(cli):
    command = [sys.executable, "-m", "pytest", "-n0", ROOT / "examples/test_softmax.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "1 passed" in done.stdout, done.stdout


def test_the_example_of_a_clients_config_starts_the_server():
    anyio, mcp = pytest.importorskip("anyio"), pytest.importorskip("mcp")
    if not (ROOT / ".venv").exists():
        pytest.skip("scripts/run would set up an environment")
    [server] = json.loads((ROOT / "examples/mcp.json").read_text())["mcpServers"].values()
    variables = dict(os.environ, HARNESS_HOME=str(Path("home").absolute()))

    async def tools():
        async with mcp.Client(
            mcp.StdioServerParameters(**server, cwd=ROOT, env=variables)
        ) as client:
            return {each.name for each in (await client.list_tools()).tools}

    assert anyio.run(tools) == {"describe_task", "judge_kernel", "profile_kernel", "best_kernel"}
