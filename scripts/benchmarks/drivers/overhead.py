"""Times the harness itself: a sweep, a judge's rounds, an audit of many graders, and starting up.

python scripts/benchmarks overhead [sweep] [lanes] [rounds] [graders] [startup]
"""

import os
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

from benchmarks import PLANTED_TASK, ROOT, SEVEN_TASKS
from benchmarks.launching import Line, empty_caches, harness, lines_in, timed
from benchmarks.printing import headed, off, table
from harness import judge

_JUDGED = {"rows": 4096, "cols": 4096}
_ROUNDS, _PAUSE_S = 3, 2


def sweep() -> None:
    """Times a sweep of 12 shapes, with and without the command's start-up."""
    points = "task.shape.rows=2048,4096,8192,16384", "task.shape.cols=1024,2048,4096"
    words = "-m", "task=rmsnorm", *points, "experiment=shapes"
    started = time.monotonic()
    harness(*words)
    rows = [["all, first compiles", f"{time.monotonic() - started:.1f}", "", ""]]
    for incumbent in ("all", "eager"):
        _, whole_s = timed(*words, f"incumbent={incumbent}")
        started = time.monotonic()
        harness(*words, f"incumbent={incumbent}")
        warm_s = time.monotonic() - started
        rows.append([incumbent, f"{whole_s:.1f}", f"{whole_s / 12:.2f}", f"{warm_s / 12:.2f}"])
    table("incumbent|12 points, s|s a point|without start-up", rows)


def lanes() -> None:
    """Sets the times of points that are measured side by side beside those of one at a time."""

    def both_ways(*words: str) -> tuple[list[Line], list[Line]]:
        with mock.patch.dict(os.environ, HARNESS_WORKERS="1"):
            alone = harness("-m", *words)
        return alone, harness("-m", *words)

    rows = []
    for runs in zip(*both_ways(*SEVEN_TASKS), strict=True):
        alone_us, beside_us = (run["metrics"]["time_us"] for run in runs)
        winners = (run["tags"]["best"] for run in runs)
        rows.append([runs[0]["params"]["task"], *winners, off(beside_us, alone_us)])
    table("task|best alone|best beside others|difference", rows)
    rows, operators = [], ("add", "softmax", "gemm")
    sweeps = both_ways(*PLANTED_TASK, f"task.shape.op={','.join(operators)}", "seed=1,2,3,4,5")
    for op in operators:
        times_us = [
            [e["metrics"]["time_us"] for e in runs if e["params"]["shape.op"] == op]
            for runs in sweeps
        ]
        alone_us, beside_us = map(statistics.median, times_us)
        rows.append([op, *(off(max(us), min(us)) for us in times_us), off(beside_us, alone_us)])
    table("kernel|spread of five alone|beside others|difference", rows)


def rounds() -> None:
    """Judges a Triton kernel that changes each time, at once and after the pause of an agent."""
    text, rows = (ROOT / "examples/kernels/softmax.py").read_text(), []
    cases = ("right", 1, 0), ("right", 1, _PAUSE_S), ("wrong", 2, 0), ("wrong", 2, _PAUSE_S)
    with judge(task="softmax", shapes=[_JUDGED], incumbent="library") as verdict_on:
        verdict_on(source=text)
        for kind, factor, pause_s in cases:
            whole_s, compile_s = [], []
            for _ in range(_ROUNDS):
                changed = f"{factor} * tl.exp(row - tl.max(row) - {time.time() % 1})"
                source = text.replace("tl.exp(row - tl.max(row))", changed)
                source = source.replace("tl.sum(powers)", f"(tl.sum(powers) / {factor})")
                time.sleep(pause_s)
                started = time.monotonic()
                result = verdict_on(source=source)
                whole_s.append(time.monotonic() - started)
                assert result.passed == (kind == "right"), result.reason
                compile_s.append(result.runs[0].metrics["candidate.compile_s"])
            medians = (f"{statistics.median(each):.2f}" for each in (whole_s, compile_s))
            rows.append([kind, str(pause_s), *medians])
    table("kernel|pause s|round s|compile_s", rows)


def graders() -> None:
    """Audits 1,000 graders, of which two in three are small enough to get a suggestion."""
    text = (ROOT / "examples/attention-grader/tests/verify_env.py").read_text()
    with tempfile.TemporaryDirectory() as folder:
        for index in range(1000):
            path = Path(folder, f"task-{index}/tests/verify_env.py")
            path.parent.mkdir(parents=True)
            path.write_text(text.replace("4096", str(512 + 6 * index)))
        printed, whole_s = timed("audit", folder, "--json")
    sizes = Counter(line["tags"]["size"] for line in lines_in(printed))
    print(f"{dict(sizes)} in {whole_s:.1f} s\n")


def startup() -> None:
    """Times three commands with empty caches, so the default run calibrates and compiles."""
    commands = [["--help"], ["roofline", "--flops=1e12", "--bytes=1e9", "--hardware=b200"], []]
    with empty_caches():
        rows = [[" ".join(["harness", *words]), f"{timed(*words)[1]:.2f}"] for words in commands]
    table("command|s", rows)


def main(*names: str) -> None:
    for section in headed([sweep, lanes, rounds, graders, startup], names):
        section()
