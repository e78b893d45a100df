"""Sets torch's best incumbent beside an expert's plain torch, on public projects' references.

    python scripts/benchmarks algebra [SPEC ...] [OVERRIDE ...]

The specs are in scripts/benchmarks/algebra, and `keypad` needs einops.
"""

from benchmarks import FOLDER
from benchmarks.launching import Line, has_times
from benchmarks.spec_commands import STANDARD, runs_of_specs
from harness.core.figures import digits
from harness.report.formats import markdown_table

HEADERS = "spec", "floor µs", "best µs", "by", "tier", "standard µs", "ratio", "caveats", "waste"
CLOSE_RATIO = 1.15


def best_us(run: Line) -> float | None:
    """Returns the time of the best incumbent that is torch's own, which `standard` is not."""
    return run["metrics"].get(f"{run['tags'].get('torch_best')}.time_us")


def ratio_of(run: Line) -> float | None:
    ours, theirs = best_us(run), run["metrics"].get(f"{STANDARD}.time_us")
    return ours / theirs if ours and theirs else None


def row(name: str, run: Line) -> list[str]:
    metrics, tags, ratio = run["metrics"], run["tags"], ratio_of(run)
    best = tags.get("torch_best", "")
    return [
        name,
        digits(metrics.get("floor_us")),
        digits(best_us(run)),
        " ".join(filter(None, [best, tags.get(f"{best}.backend")])),
        tags.get("torch_tier", ""),
        digits(metrics.get(f"{STANDARD}.time_us")),
        f"{ratio:.2f}" if ratio else "failed",
        tags.get("caveats", "").replace(",", ", "),
        " ".join(tags.get("waste", "").split()),
    ]


def main(*words: str) -> None:
    runs = runs_of_specs(FOLDER / "algebra", "quick", words)
    print(markdown_table(HEADERS, [row(name, run) for name, run in runs.items()]))
    ratios = [ratio_of(run) for run in runs.values() if has_times(run, STANDARD)]
    close = sum(ratio <= CLOSE_RATIO for ratio in ratios if ratio)
    share = f"{close} of {len(runs)} ({close / len(runs):.0%})"
    print(f"\n{share} are within {CLOSE_RATIO}× of `standard`. One that failed counts as a miss.")
