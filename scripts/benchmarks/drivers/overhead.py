"""Times the harness itself: a sweep, an audit of many graders, and starting up.

python scripts/benchmarks overhead [sweep] [graders] [startup]
"""

import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks import ROOT
from benchmarks.launching import empty_caches, harness, lines_in, timed
from benchmarks.printing import headed, table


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
    for section in headed([sweep, graders, startup], names):
        section()
