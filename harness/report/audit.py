"""An audit in the terminal, and as CSV."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from harness.core.figures import counted, digits, prefixed
from harness.core.run import Run
from harness.report.console import Cell, print_facts, print_table, say, styled
from harness.report.formats import csv_text
from harness.report.verdict import FLOOR_ALONE

_STYLES = {"too_small": "red", "marginal": "yellow", "failed": "bold red"}
_HEADERS = ("task", "FLOPs", "bytes", "floor µs", "bound", "size", "to reach 200 µs")
_CSV_PARAMS = ("task", "task.path", "dtype", "hardware")
_CSV_METRICS = ("flops", "bytes", "floor_us", "grow.size", "grow.floor_us", "grow.bytes")
_CSV_TAGS = ("status", "bound", "size", "work", "grow.dim", "caveats", "warnings", "error")


def print_audit(runs: Sequence[Run], hardware: str, quality: bool = False) -> None:
    say(f"{counted(len(runs), 'task')} on {hardware}", "bold")
    say()
    named = list(zip(_names(runs), runs, strict=True))
    print_table(_HEADERS, [_row(name, run) for name, run in named], _HEADERS[1:4])
    say()
    facts: list[tuple[str, Cell]] = []
    for name, run in named:
        if error := run.tags.get("error"):
            label = "Failed" if run.status == "failed" else "No floor"
            facts.append((label, f"{name}: {error.splitlines()[0]}"))
        facts += [
            ("Warning", f"{name}: {line}") for line in run.tags.get("warnings", "").splitlines()
        ]
    sizes = Counter(map(_size, runs)).most_common()
    facts.append(("Sizes", ", ".join(f"{count} {size}" for size, count in sizes)))
    facts += _flaws(named) if quality else []
    facts.append(("Floors", FLOOR_ALONE))
    print_facts([*facts, *([("Sweep", runs[0].tags["sweep"])] if runs[0].run_id else [])])


def _flaws(named: list[tuple[str, Run]]) -> list[tuple[str, Cell]]:
    facts: list[tuple[str, Cell]] = []
    for name, run in named:
        for flaw in filter(None, run.tags.get("flaws", "").split(",")):
            facts.append(("Flaw", styled(f"{name}: {flaw}: {run.tags[f'flaws.{flaw}']}.", "red")))
        if why := run.tags.get("flaws.unsearched"):
            facts.append(("Not searched", f"{name}: {why}"))
    searched = [run for _, run in named if run.floor_us and "flaws.unsearched" not in run.tags]
    flawed = sum("flaws" in run.tags for run in searched)
    return [*facts, ("Quality", f"{flawed} of {counted(len(searched), 'task')} can be gamed.")]


def audit_csv(runs: Sequence[Run], quality: bool = False) -> str:
    tags = (*_CSV_TAGS, "flaws", "flaws.unsearched") if quality else _CSV_TAGS

    def row(run: Run) -> list[object]:
        shape = " ".join(f"{k[6:]}={v}" for k, v in run.params.items() if k.startswith("shape."))
        figures = map(run.metrics.get, _CSV_METRICS)
        return [*map(run.params.get, _CSV_PARAMS), shape, *figures, *map(run.tags.get, tags)]

    return csv_text((*_CSV_PARAMS, "shape", *_CSV_METRICS, *tags), map(row, runs))


def _names(runs: Sequence[Run]) -> list[str]:
    """With their folders, where tasks share a name."""
    uses = Counter(run.params["task"] for run in runs)
    folders = [Path(run.params["task.path"]).parent.name for run in runs]
    names = [run.params["task"] for run in runs]
    return [
        f"{f}/{name}" if uses[name] > 1 else name for f, name in zip(folders, names, strict=True)
    ]


def _size(run: Run) -> str:
    return run.tags.get("size") or run.tags["status"]


def _row(name: str, run: Run) -> list[Cell]:
    metrics, growth = run.metrics, ""
    if dim := run.tags.get("grow.dim"):
        growth = f"{dim} {run.params[f'shape.{dim}']} → {metrics['grow.size']:.0f}"
        growth += f", in {prefixed(metrics['grow.bytes'], 'B')}" if "grow.bytes" in metrics else ""
    work = [
        prefixed(metrics[key], unit) if key in metrics else ""
        for key, unit in (("flops", ""), ("bytes", "B"))
    ]
    size = styled(_size(run), _STYLES.get(_size(run), ""))
    return [name, *work, digits(run.floor_us), run.bound or "", size, growth]
