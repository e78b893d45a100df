"""Runs in the order of the time that could be recovered, and that list as Markdown and CSV."""

from collections.abc import Sequence

from harness.analysis.summary import Summary
from harness.core.figures import counted, digits, headroom_of, times
from harness.core.logged_run import LoggedRun
from harness.core.run import Run
from harness.report.formats import csv_text, filled_columns, markdown_table
from harness.system.text import markdown_facts, markdown_text

_FIGURES = ("time µs", "floor µs", "headroom", "recoverable µs")


def recoverable_us(run: Run) -> float | None:
    least_us = LoggedRun.of(run).reachable_us or run.floor_us
    return max(0.0, run.time_us - least_us) if run.time_us and least_us else None


def ranked(runs: Sequence[Run]) -> list[LoggedRun]:
    return sorted(
        map(LoggedRun.of, runs), key=lambda run: (-(recoverable_us(run) or 0), not run.timed)
    )


def ranking_markdown(runs: Sequence[Run], summed: Summary) -> str:
    """Returns the ranked runs as a Markdown table.

    It opens with the devices and versions, and leaves out columns that would be empty.
    """
    headers = ["task", "label", "tier", *_FIGURES, "best", "torch alone", "caveats", "why"]
    rows = [
        [
            run.name,
            run.label,
            run.tier or run.status or "",
            digits(run.time_us),
            digits(run.floor_us),
            headroom_of(run),
            digits(recoverable_us(run), 3),
            run.best,
            _after_torch(run),
            " ".join(run.caveats),
            run.why or run.error,
        ]
        for run in ranked(runs)
    ]
    table = markdown_table(*filled_columns(headers, rows), _FIGURES)
    paragraphs = markdown_text(summary(runs)), *markdown_facts(summed.statements), table
    return "\n\n".join(paragraphs) + "\n"


def _after_torch(run: LoggedRun) -> str:
    """Returns the tier and the headroom with torch alone, or nothing where torch won."""
    return f"{run.torch_tier}, {times(run.torch_headroom)}" if run.beats_torch else ""


def ranking_csv(runs: Sequence[Run]) -> str:
    def row(run: LoggedRun) -> list[object]:
        figures = run.time_us, run.floor_us, run.headroom, recoverable_us(run)
        named = run.run_id, run.name, run.label, run.device
        verdict = run.status, run.tier, run.best, run.bound, ",".join(run.caveats)
        return [*named, *figures, *verdict, run.why, run.error]

    headers = "run_id name label device time_us floor_us headroom recoverable_us"
    headers += " status tier best bound caveats why error"
    return csv_text(headers.split(), map(row, ranked(runs)))


def summary(runs: Sequence[Run]) -> str:
    parts = [counted(len(runs), "run")]
    timed = [run for run in runs if run.timed]
    keys = ("device", "driver", "torch", "triton", "timer", "incumbent") if timed else ["hardware"]
    for key in keys:
        if values := list(dict.fromkeys(r.params[key] for r in timed or runs if key in r.params)):
            parts.append(f"{key} {', '.join(values[:4])}".removeprefix("device "))
    return " · ".join(parts)
