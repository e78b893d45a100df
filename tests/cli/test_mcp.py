"""`harness mcp`, through the SDK's own client."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.kit import ROOT, eventually, is_running

anyio, mcp = pytest.importorskip("anyio"), pytest.importorskip("mcp")
pytestmark = pytest.mark.integration

TASK = {
    "overrides": ["task=softmax", "hardware=cpu", "incumbent=eager", "timer.max_s=0.02"],
    "shapes": [{"rows": 4, "cols": 64}, {"rows": 8, "cols": 100}],
}
RIGHT = "def run(x):\n    print('noise')\n    return x.softmax(-1)\n"
SLOW = "import time\ndef run(x):\n    time.sleep(0.005)\n    return x.softmax(-1)\n"
FRAGILE = "def run(x):\n    e = x.float().exp()\n    return (e / e.sum(-1, True)).to(x)\n"
HANGS = "import os, time\nopen('pid', 'w').write(str(os.getpid()))\ntime.sleep(999)\n"


def served(talk):
    async def session():
        variables = dict(os.environ) | {"PYTHONPATH": str(ROOT)}
        command = mcp.StdioServerParameters(
            command=sys.executable, args=["-m", "harness", "mcp"], env=variables
        )
        async with mcp.Client(command) as client:
            await talk(client)

    anyio.run(session)


def test_an_agents_loop(cli):
    async def talk(client):
        async def call(tool, **more):
            return (await client.call_tool(tool, TASK | more)).structured_content

        task = await call("describe_task")
        assert task["signature"] == "run(x: bf16[4, 64]) -> bf16[4, 64]"
        assert "def reference(" in task["reference"]
        assert all(each["time_to_beat_us"] > each["floor_us"] > 0 for each in task["shapes"])
        assert (await call("best_kernel"))["found"] is False

        assert "times 128" in (await call("judge_kernel", source=FRAGILE))["reason"]
        verdicts = [await call("judge_kernel", source=each) for each in (RIGHT, SLOW)]
        assert [(each["passed"], len(each["runs"])) for each in verdicts] == [(True, 2)] * 2
        profile = await call("profile_kernel", source=FRAGILE)
        assert (profile["passed"], profile["runs"][0]["limits"]) == (True, [])
        assert (await call("best_kernel"))["source"] == RIGHT

        long = await client.call_tool(
            "judge_kernel", TASK | {"source": "raise OSError('é' * 9999)"}
        )
        assert len(json.dumps(long.model_dump(mode="json", exclude_none=True))) < 2000
        refused = await client.call_tool("describe_task", {"overrides": ["task=sofmax"]})
        assert (refused.is_error, "softmax" in refused.content[0].text) == (True, True)

    served(talk)
    assert sum("candidate" in run["params"] for run in cli("runs", "--json").lines) == 8


def test_a_round_reports_progress_and_can_be_cancelled(cli):
    async def talk(client):
        steps = []
        with anyio.CancelScope() as scope:

            async def heard(progress, total, message):
                steps.append(message)
                if Path("pid").exists() and Path("pid").read_text():
                    scope.cancel()

            await client.call_tool("judge_kernel", TASK | {"source": HANGS}, None, heard)
        assert scope.cancelled_caught
        assert len(set(steps)) > 1
        verdict = await client.call_tool("judge_kernel", TASK | {"source": RIGHT})
        assert verdict.structured_content["passed"]
        assert eventually(lambda: not is_running(Path("pid").read_text()))

    served(talk)
