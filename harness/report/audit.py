"""An audit in the terminal, and as CSV."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from harness.core.figures import counted, digits, prefixed
from harness.core.logged_sweeps import LoggedSizing
from harness.core.run import Run
from harness.report.console import Cell, print_facts, print_table, say, styled
from harness.report.formats import csv_text
from harness.report.verdict import FLOOR_ALONE

_STYLES = {"too_small": "red", "marginal": "yellow", "failed": "bold red"}
_HEADERS = ("task", "FLOPs", "bytes", "floor µs", "bound", "size", "to reach 200 µs")
_CSV_PARAMS = ("task", "task.path", "dtype", "hardware")
_CSV_METRICS = ("flops", "bytes", "floor_us", "grow.size", "grow.floor_us", "grow.bytes")
_CSV_TAGS = ("status", "bound", "size", "work", "grow.dim", "caveats", "warnings", "error")


def print_audit(stored: Sequence[Run], hardware: str, quality: bool = False) -> None:
    runs = [LoggedSizing.of(each) for each in stored]
    say(f"{counted(len(runs), 'task')} on {hardware}", "bold")
    say()
    named = list(zip(_names(runs), runs, strict=True))
    print_table(_HEADERS, [_row(name, run) for name, run in named], _HEADERS[1:4])
    say()
    facts: list[tuple[str, Cell]] = []
    for name, run in named:
        if run.error:
            label = "Failed" if run.status == "failed" else "No floor"
            facts.append((label, f"{name}: {run.error.splitlines()[0]}"))
        if run.flops_as_written and run.flops:
            amounts = f"{prefixed(run.flops, 'FLOP')}, not {prefixed(run.flops_as_written, 'FLOP')}"
            facts.append(("Reordered", f"{name}: in a cheaper order it takes {amounts}."))
        facts += [("Waste", f"{name}: {line}.") for line in run.waste]
        facts += [("Warning", f"{name}: {line}") for line in run.warnings]
    sizes = Counter(map(_size, runs)).most_common()
    facts.append(("Sizes", ", ".join(f"{count} {size}" for size, count in sizes)))
    facts += _flaws(named) if quality else []
    facts.append(("Floors", FLOOR_ALONE))
    print_facts([*facts, *([("Sweep", runs[0].sweep_id)] if runs[0].run_id else [])])


def _flaws(named: list[tuple[str, LoggedSizing]]) -> list[tuple[str, Cell]]:
    facts: list[tuple[str, Cell]] = []
    for name, run in named:
        for flaw, evidence in run.flaws.items():
            facts.append(("Flaw", styled(f"{name}: {flaw}: {evidence}.", "red")))
        if run.why_unsearched:
            facts.append(("Not searched", f"{name}: {run.why_unsearched}"))
    searched = [run for _, run in named if run.floor_us and not run.why_unsearched]
    flawed = sum(bool(run.flaws) for run in searched)
    return [*facts, ("Quality", f"{flawed} of {counted(len(searched), 'task')} can be gamed.")]


def audit_csv(runs: Sequence[Run], quality: bool = False) -> str:
    """Returns a row for each task, with the logged names as its columns."""
    tags = (*_CSV_TAGS, "flaws", "flaws.unsearched") if quality else _CSV_TAGS

    def row(run: Run) -> list[object]:
        shape = " ".join(f"{dim}={size}" for dim, size in LoggedSizing.of(run).shape.items())
        figures = map(run.metrics.get, _CSV_METRICS)
        usual = [*map(run.params.get, _CSV_PARAMS), shape, *figures, *map(run.tags.get, tags)]
        return [*usual, run.metrics.get("flops_as_written"), run.tags.get("waste")]

    headers = *_CSV_PARAMS, "shape", *_CSV_METRICS, *tags, "flops_as_written", "waste"
    return csv_text(headers, map(row, runs))


def _names(runs: Sequence[LoggedSizing]) -> list[str]:
    """Returns each task's name, with its folder where tasks share a name."""
    uses = Counter(run.task for run in runs)
    return [
        f"{Path(run.path).parent.name}/{run.task}" if uses[run.task] > 1 else run.task
        for run in runs
    ]


def _size(run: LoggedSizing) -> str:
    return run.size or run.status or ""


def _row(name: str, run: LoggedSizing) -> list[Cell]:
    growth = ""
    if dim := run.grow_dim:
        growth = f"{dim} {run.shape[dim]} → {run.grow_size:.0f}"
        growth += f", in {prefixed(run.grow_bytes, 'B')}" if run.grow_bytes else ""
    amounts = (run.flops, ""), (run.bytes, "B")
    work = [prefixed(amount, unit) if amount else "" for amount, unit in amounts]
    size = styled(_size(run), _STYLES.get(_size(run), ""))
    return [name, *work, digits(run.floor_us), run.bound or "", size, growth]
