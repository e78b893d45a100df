"""An experiment's steps in time, in the terminal and as a page of plots."""

import dataclasses
import datetime
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from harness.analysis.compare.changes import Pair
from harness.analysis.compare.pairing import differing_params
from harness.analysis.history import LevelChange, Series
from harness.analysis.summary import Statements, summary_of
from harness.core.figures import counted, digits, short_id
from harness.core.implementations import implementation_named
from harness.core.logged_run import LoggedRun
from harness.core.run import Run
from harness.report.comparison import difference_text, kernels_text
from harness.report.console import print_facts, say, styled
from harness.report.plots import chart
from harness.report.templates import render

_MOST_PLOTS = 200


@dataclass(frozen=True)
class Finding:
    """A step, or a time that was lost."""

    name: str
    implementation: str
    old: Run
    new: Run
    change: str  # slower, faster or broken
    stands: bool
    changed: list[str]
    old_us: float
    new_us: float | None = None

    @property
    def ratio(self) -> float | None:
        return self.new_us and self.new_us / self.old_us

    @property
    def command(self) -> str:
        devices = {LoggedRun.of(run).device for run in (self.old, self.new)}
        mixed = " --mixed" if len(devices) > 1 else ""
        return f"harness compare {short_id(self.old)} {short_id(self.new)}{mixed}"

    @property
    def headline(self) -> str:
        when = datetime.datetime.fromtimestamp(self.new.started_ms / 1000).strftime(
            "%Y-%m-%d %H:%M"
        )
        if self.ratio is None:
            return f"{self.implementation} has no time on {when}"
        times = f"{digits(self.old_us)} → {digits(self.new_us)} µs"
        said = f"{self.implementation} {100 * (self.ratio - 1):+.1f}% on {when}, {times}"
        return f"{said}. It still stands" if self.stands else said

    def as_run(self) -> Run:
        """Returns the new run, with the names that `compare --json` has."""
        name, figures = self.implementation, {"baseline_us": self.old_us, "ratio": self.ratio}
        tags = {"baseline": self.old.run_id, f"{name}.change": self.change}
        tags[f"{name}.stands"] = str(self.stands).lower()
        tags[f"{name}.changed"] = "; ".join(self.changed)
        metrics = {f"{name}.{key}": value for key, value in figures.items() if value}
        return dataclasses.replace(
            self.new, metrics=self.new.metrics | metrics, tags=self.new.tags | tags
        )


def findings_in(
    series: Sequence[Series], across: Callable[[LevelChange], Pair | None]
) -> list[Finding]:
    """Returns every step and lost time in these series. Those that stand come first."""
    findings = []
    for each in series:
        finding = functools.partial(Finding, each.name, each.implementation)
        for step in each.steps:
            changed = _changed(step, across(step), each.implementation)
            facts = step.change, step.stands, changed, step.old_us, step.new_us
            findings.append(finding(step.old, step.new, *facts))
        if lost := each.broken_in:
            reason = (
                implementation_named(lost, each.implementation).reason or LoggedRun.of(lost).error
            )
            reason = reason.partition("\n")[0][:300] or "it was not tried"
            findings.append(
                finding(each.runs[-1], lost, "broken", True, [reason], each.times_us[-1])
            )
    return sorted(findings, key=lambda each: (not each.stands, each.name, each.new.started_ms))


def _changed(step: LevelChange, pair: Pair | None, implementation: str) -> list[str]:
    differences = pair.differences if pair else differing_params(step.old, step.new)
    said = [difference_text(key, *both) for key, both in differences.items()]
    rows = [row for row in (pair.rows if pair else ()) if row.name == implementation]
    return said + [f"kernels of {kernels_text(row)}" for row in rows if row.gone or row.added]


def _summary(series: Sequence[Series], findings: Sequence[Finding]) -> str:
    runs = {run.run_id for each in series for run in each.runs}
    standing = sum(each.stands for each in findings)
    said = f"Experiment {series[0].runs[0].experiment}: {counted(len(runs), 'run')}, "
    said += f"{counted(len(findings), 'step')}, {counted(standing, 'regression')} standing."
    if lone := sum(len(each.runs) == 1 for each in series):
        said += f" {lone} of {len(series)} series have only one run so far."
    return said


def _doubts(series: Sequence[Series]) -> Statements:
    return summary_of({each.name: each.runs[-1] for each in series}).doubts


def print_history(series: Sequence[Series], findings: Sequence[Finding], page: str) -> None:
    say(_summary(series, findings), "bold")
    for each in findings:
        say()
        say(each.name, "bold")
        headline = styled(f"{each.headline}.", "red" if each.stands else "")
        changed = [("Changed", text) for text in each.changed or ["nothing that was logged"]]
        print_facts([(each.change.capitalize(), headline), *changed, ("See", each.command)])
    say()
    print_facts([*_doubts(series), ("Plots", page)])


def history_html(series: Sequence[Series], findings: Sequence[Finding]) -> str:
    ordered = sorted(series, key=lambda each: (not each.has_regressed, not each.steps))
    plotted = [each for each in ordered if len(each.runs) > 1]
    return render(
        "history.html",
        summary=_summary(series, findings),
        doubts=_doubts(series),
        findings=findings,
        # They come from a template that has escaped what it was given.
        plots=[Markup(_plot(each)) for each in plotted[:_MOST_PLOTS]],
        more=max(0, len(plotted) - _MOST_PLOTS),
    )


def _plot(series: Series) -> str:
    times, steps = series.times_us, series.steps
    spots = [(float(at), us) for at, us in enumerate(times, 1)]
    drawn = [chart.Series(spots, "run", chart.COLOURS[0])]
    if steps:
        edges = [0, *(series.runs.index(step.new) for step in steps), len(times)]
        levels = [steps[0].old_us, *(step.new_us for step in steps)]
        spans = zip(itertools.pairwise(edges), levels, strict=True)
        line = [(at + 0.5, us) for span, us in spans for at in span]
        drawn.append(chart.Series(line, "level", chart.COLOURS[1], "solid", ""))
    x = chart.Axis("run, oldest first", 0.5, len(times) + 0.5, is_linear=True, least_step=1)
    y = chart.Axis("µs", min(times) * 0.97, max(times) * 1.03, is_linear=True)
    return chart.chart_svg(series.name, series.implementation, x, y, drawn)
