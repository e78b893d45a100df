"""The README's commands, the guides' and the examples run as they are written."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cli.arguments import COMMANDS
from tests.kit import ROOT, TINY

pytestmark = [pytest.mark.integration, pytest.mark.slow]

GUIDES = "tasks", "kernels", "models", "compilers", "teams"


def commands_in(page):
    """Returns the page's commands that have no placeholder and need nothing special."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    lines = re.findall(r"^harness .*", "".join(blocks), re.MULTILINE)
    plain = (line for line in lines if not re.search(r"# needs|\b(FOLDER|[A-Z]+_ID)\b", line))
    return [shlex.split(line, comments=True)[1:] for line in plain]


def test_every_command_in_the_readme(cli):
    Path("examples").symlink_to(ROOT / "examples")
    commands = commands_in("README.md")
    assert len(commands) == (ROOT / "README.md").read_text().count("\nharness ")
    for words in commands:
        done = cli(*words)
        assert done.status == 0, done.out + done.err
        assert words == ["report"] or re.search(r"\bT[1-4]\b|^Result", done.out, re.MULTILINE)
        assert "candidate_fragile" not in done.out


@pytest.mark.parametrize("guide", GUIDES)
def test_the_commands_in_a_guide(quick, cli, guide):
    """They run in order, after one run. What compiles or samples for long is cut short."""
    Path("examples").symlink_to(ROOT / "examples")
    quick(*TINY)
    commands = commands_in(f"docs/{guide}.md")
    assert commands
    for words in commands:
        if words[0] not in COMMANDS or words[0] == "rank":
            names_its_own = any(word.startswith("incumbent=") for word in words)
            words += ["timer.max_s=0.02", *([] if names_its_own else ["incumbent=eager"])]
        done = cli(*words)
        assert done.status == 0, (words, done.out + done.err)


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
