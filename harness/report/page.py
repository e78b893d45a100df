"""Runs as one HTML page, which needs no network and runs no script."""

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from harness.analysis.compare.changes import Comparison, Read
from harness.analysis.summary import Summary, summary_of_sweep
from harness.core.figures import digits, headroom_of, times
from harness.core.kernel_names import short_kernel_name
from harness.core.logged_run import LoggedRun
from harness.core.measurement import Measurement
from harness.core.results import results_of
from harness.core.run import Run
from harness.core.tiers import TIER_MEANINGS
from harness.core.verdict import CAVEAT_MEANINGS
from harness.report.candidate import score_statements
from harness.report.comparison import comparison_parts
from harness.report.formats import filled_columns
from harness.report.kernels import resources_text, with_shares
from harness.report.listing import varying_params
from harness.report.plots.chart import TIER_COLOURS
from harness.report.plots.roofline import roofline_svg
from harness.report.plots.sweep import sweep_plots
from harness.report.ranking import ranked, recoverable_us, summary
from harness.report.templates import render
from harness.report.verdict import implementation_table, run_facts

# Kernels and a plot come with this many runs from the top. A server sends each run's separately.
_MOST_DETAILED = 50
_MOST_KERNELS = 6
_MOST_SETTINGS = 6


def report_html(
    title: str,
    runs: Sequence[Run],
    read: Read,
    summed: Summary,
    comparisons: Sequence[Comparison] = (),
) -> str:
    return _page(title, ranked(runs), read, sweep_plots(runs), summed, comparisons)


def sweep_files(parent: Run, runs: Sequence[Run], read: Read) -> dict[str, str]:
    """Returns a sweep's page, and each of its plots as a file of its own, by file name."""
    plots = sweep_plots(runs)
    page = _page(parent.name, ranked(runs), read, plots, summary_of_sweep(parent, runs), ())
    return plots | {"report.html": page}


def _page(
    title: str,
    runs: list[LoggedRun],
    read: Read,
    plots: dict[str, str],
    summed: Summary,
    comparisons: Sequence[Comparison],
) -> str:
    settings = [key for key in varying_params([r for r in runs if r.floor_us]) if key != "label"]
    most_us = (recoverable_us(runs[0]) if runs else None) or 1
    tiers = Counter(run.tier or run.status or "" for run in runs)
    caveats = {name for run in runs for name in run.caveats}
    return render(
        "page.html",
        title=title,
        notices=summed.notices,
        doubts=summed.doubts,
        summary=summary(runs),
        tiers=[(name, tiers[name]) for name in sorted(tiers) if name != "ok"],
        tier_colours=TIER_COLOURS,
        comparisons=[comparison_parts(each) for each in comparisons],
        scores=[text for _, text, _ in score_statements(runs)],
        # They come from templates that have escaped what they were given.
        plots=[Markup(svg) for svg in plots.values()],
        judged=any(run.candidate.name for run in runs),
        rows=[
            _row(run, settings, most_us, read if rank < _MOST_DETAILED else None)
            for rank, run in enumerate(runs)
        ],
        meanings=[
            *sorted((tier, text) for tier, text in TIER_MEANINGS.items() if tier in tiers),
            *((name, text) for name, text in CAVEAT_MEANINGS.items() if name in caveats),
        ],
    )


def _row(run: LoggedRun, settings: list[str], most_us: float, read: Read | None) -> dict[str, Any]:
    left_us = recoverable_us(run)
    headers, rows = filled_columns(*implementation_table(run))
    measurement = read(run) if read and run.timed else None
    return {
        "run": run,
        "settings": [f"{k}={run.params[k]}" for k in settings if k in run.params][:_MOST_SETTINGS],
        "figures": [digits(run.time_us), digits(run.floor_us), headroom_of(run)],
        "recoverable": "0" if left_us == 0 else digits(left_us),
        "bar_pct": round(100 * (left_us or 0) / most_us),
        "candidate": run.candidate.status if run.candidate.is_rejected else times(run.speedup),
        "why": run.why or run.error[:300],
        "headers": headers,
        "implementations": [list(map(str, row)) for row in rows],
        "facts": [(label, str(text)) for label, text in run_facts(run)],
        "kernels": _kernels(run, measurement) if measurement else [],
        "plot": Markup(roofline_svg(run) if read else ""),
        "replay": shlex.join(["harness", "replay", run.run_id]) if run.floor_us else "",
    }


def _kernels(run: LoggedRun, measurement: Measurement) -> list[dict[str, Any]]:
    timed = sorted((r for r in results_of(measurement) if r.time_us), key=lambda r: r.time_us or 0)
    return [
        {
            "name": result.name,
            "why": run.implementation(result.name).why,
            "limits": run.implementation(result.name).limits,
            "kernels": [
                (
                    short_kernel_name(k.name),
                    k.name,
                    resources_text(result, k),
                    f"{k.launches:g}",
                    digits(k.time_us),
                    round(pct),
                )
                for k, pct in with_shares(result)[:_MOST_KERNELS]
            ],
            "more": max(0, len(result.kernels) - _MOST_KERNELS),
        }
        for result in timed
    ]
