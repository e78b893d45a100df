"""Sends rounds to `harness mcp` through the SDK's client, with crashes and hangs among them.

python scripts/benchmarks agent [ROUNDS] [OVERRIDE ...]

It prints the seconds of each kind of round, the server's memory, and what is left afterwards.
"""

import os
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import anyio
import mcp

from benchmarks import launching
from benchmarks.printing import table

_TASK = "task=softmax", "task.shape={rows:64,cols:1024}", "timeout_s=5"
_KERNELS = {
    "right": "run = lambda x: x.softmax(-1)",
    "wrong": "run = lambda x: x.softmax(0)",
    "crash": "import os\nrun = lambda x: os.abort()",
    "hang": "import time\nrun = lambda x: time.sleep(999)",
}
_MARK = f"AGENT_BENCHMARK={os.getpid()}"


def _kind_of(number: int) -> str:
    if number % 10 == 9:
        return "hang" if number % 50 == 49 else "crash"
    return "wrong" if number % 2 else "right"


def _megabytes() -> list[float]:
    """Returns the memory of each process that has the server's variables."""
    sizes = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if _MARK.encode() in (folder / "environ").read_bytes():
                pages = int((folder / "statm").read_text().split()[1])
                sizes.append(pages * os.sysconf("SC_PAGE_SIZE") / 1e6)
        except OSError:
            continue
    return sizes


async def _talk(rounds: int, overrides: list[str]) -> set[str]:
    variables = launching.environment(dict([_MARK.split("=")]))
    server = mcp.StdioServerParameters(
        command=sys.executable, args=["-m", "harness", "mcp"], env=variables
    )
    seconds, memory, ids = defaultdict(list), [], set()
    async with mcp.Client(server) as client:
        await client.call_tool("describe_task", {"overrides": overrides})
        for number in range(rounds):
            kind, started = _kind_of(number), time.monotonic()
            given = {"overrides": overrides, "source": f"# {number}\n{_KERNELS[kind]}\n"}
            verdict = (await client.call_tool("judge_kernel", given)).structured_content
            assert verdict["passed"] == (kind == "right"), verdict
            seconds[kind].append(time.monotonic() - started)
            ids |= {run["run_id"] for run in verdict["runs"]}
            if number in (rounds // 10, rounds // 2, rounds - 2):
                memory.append([str(number), f"{sum(_megabytes()):,.0f}"])
    rows = [[k, str(len(each)), f"{statistics.median(each):.2f}"] for k, each in seconds.items()]
    table("round|count|median s", rows)
    table("after round|MB", memory)
    return ids


def main(rounds: str = "300", *overrides: str) -> None:
    ids = anyio.run(_talk, int(rounds), [*_TASK, *overrides])
    stored = {line["tags"]["journal_id"] for line in launching.harness("runs")}
    table("runs lost|processes left", [[str(len(ids - stored)), str(len(_megabytes()))]])
