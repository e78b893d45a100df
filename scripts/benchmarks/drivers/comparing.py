"""Plants slowdowns, and counts what `compare` and `history` find.

python scripts/benchmarks comparing [compare] [history] [settings]
"""

import time
from collections import Counter

from benchmarks import PLANTED_TASK
from benchmarks.launching import harness, printed_by, start
from benchmarks.printing import headed, table


def compare() -> None:
    """Compares twenty pairs of identical runs, and twenty with a slowdown of 3%."""
    words = "-m", *PLANTED_TASK, "task.shape.op=layer_norm,add,softmax,gemm", "experiment=planted"
    identical, planted = [], []
    for rows in (16384, 20480, 24576, 28672, 32768):
        sweeps = [
            harness(*words, f"task.shape.rows={rows}", *more)[0]["tags"]["sweep"]
            for more in ([], [], ["env.vars.PLANTED_PCT=3"])
        ]
        identical += harness("compare", sweeps[0], sweeps[1])
        planted += harness("compare", sweeps[1], sweeps[2])
    lines = []
    for name, pairs in (("identical", identical), ("3% more work", planted)):
        calls = Counter(pair["tags"]["eager.change"] for pair in pairs)
        ratios = sorted(pair["metrics"]["eager.ratio"] for pair in pairs)
        counts = [str(calls[change]) for change in ("same", "unclear", "slower", "faster")]
        lines.append([name, *counts, f"{ratios[0]:.3f} to {ratios[-1]:.3f}"])
    table("pairs|same|unclear|slower|faster|ratios", lines)


def history() -> None:
    """Checks a history of ten runs, of which the last three do 3% more work."""
    experiment = f"planted-{time.time_ns()}"
    for night in range(10):
        more = f"env.vars.PLANTED_PCT={3 * (night >= 7)}", f"tags.commit=night{night}"
        harness(*PLANTED_TASK, *more, f"experiment={experiment}")
    checking = start("history", "--experiment", experiment, "--check", stdout=None)
    print(f"exit status {checking.wait()}\n")


def settings() -> None:
    """Compares two settings of one compiler, as a user would."""
    words = (
        "-m",
        "task=softmax,cross_entropy",
        "incumbent=compile",
        "env=default,coordinate_descent",
    )
    sweep_id = harness(*words, "experiment=settings")[0]["tags"]["sweep"]
    print(printed_by("compare", sweep_id, "--by", "env", "--markdown"))


def main(*names: str) -> None:
    for section in headed([compare, history, settings], names):
        section()
