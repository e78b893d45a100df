"""Kills a leaderboard and resumes it, then times it with its compiles cached.

python scripts/benchmarks leaderboard FOLDER [OVERRIDE ...]

FOLDER holds KernelBench problems. The page is written to the current folder.
"""

import itertools
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.drivers.judging import KERNELS
from benchmarks.launching import harness, start
from benchmarks.printing import table
from harness.analysis.leaderboard import ENTRANT
from harness.core.run import Run
from harness.tracking.finding import find_run

ENTRANTS = KERNELS | {
    "compiled": "import torch\nclass ModelNew(Model):\n    forward = torch.compile(Model.forward)\n"
}


def write_submissions(problems: list[Path], folder: Path) -> None:
    for entrant, text in ENTRANTS.items():
        (folder / entrant).mkdir()
        for problem in problems:
            (folder / entrant / problem.name).write_text(text)


def killed(words: list[str], at_point: int) -> str:
    """Kills the command as it reaches that point, and returns the override that resumes it."""
    said = ""
    with start(*words, stdout=None, stderr=subprocess.PIPE) as process:
        for line in process.stderr:
            said += line
            if line.startswith(f"point {at_point} of"):
                process.kill()
                return re.search(r"resume=\w+", said)[0]
    sys.exit(f"It ended before it could be killed:\n{said}")


def runs_of(standings: list[dict]) -> list[Run]:
    records, sweep = find_run(standings[0]["tags"]["leaderboard"], print)
    return sorted(records.points(sweep), key=lambda run: run.ended_ms)


def row(name: str, standings: list[dict]) -> list[str]:
    correct = {each["params"]["entrant"]: each["metrics"]["correct_pct"] for each in standings}
    return [name, str(len(runs_of(standings))), *(f"{correct[each]:.0f}%" for each in ENTRANTS)]


def main(folder: str, *overrides: str) -> None:
    problems = sorted(Path(folder).glob("*.py"))
    with tempfile.TemporaryDirectory() as submissions:
        write_submissions(problems, Path(submissions))
        words = ["leaderboard", folder, submissions, *overrides]
        resumed = harness(killed(words, at_point=2 * len(problems)))
        cached = harness(*words)
    rows = [row("killed and resumed", resumed), row("whole", cached)]
    table(f"leaderboard|runs|{'|'.join(ENTRANTS)}", rows)
    # From the end of one run to the end of the next, so that what lies between them counts.
    pairs = itertools.pairwise(runs_of(cached))
    seconds = [(run.ended_ms - last.ended_ms) / 1e3 for last, run in pairs if ENTRANT in run.tags]
    figures = min(seconds), statistics.median(seconds), max(seconds)
    table("least s|median s|most s", [[f"{each:.1f}" for each in figures]])
