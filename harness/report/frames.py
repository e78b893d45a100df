"""Results as pandas frames."""

from collections.abc import Sequence
from typing import Any

import pandas

from harness.analysis.compare.changes import Comparison
from harness.analysis.regions import in_rank_order
from harness.core.run import Run
from harness.report.comparison import COLUMNS, comparison_rows
from harness.report.history import Finding


def runs_frame(runs: Sequence[Run]) -> pandas.DataFrame:
    def own(run: Run) -> dict[str, Any]:
        named = {key: getattr(run, key) for key in ("run_id", "name", "experiment")}
        return named | {"started": _time(run)}

    frame = pandas.DataFrame([run.tags | run.params | run.metrics | own(run) for run in runs])
    # These exist even in a frame without a timed run, so that a filter on them never raises.
    first = ["run_id", "name", "experiment", "started", "task", "dtype", "status", "tier"]
    first += ["headroom", "time_us", "floor_us"]
    return frame.reindex(columns=[*first, *sorted(set(frame.columns) - set(first))])


def regions_frame(ranking: Run, runs: Sequence[Run]) -> pandas.DataFrame:
    frame = runs_frame(in_rank_order(runs))
    first = ["region", "modules", "calls", "switch_us", "kernel_us", "best"]
    frame = frame.reindex(columns=[*first, *(each for each in frame if each not in first)])
    frame.attrs.update(ranking.metrics, run_id=ranking.run_id)
    return frame


def comparison_frame(comparisons: Sequence[Comparison]) -> pandas.DataFrame:
    return pandas.DataFrame(comparison_rows(comparisons), columns=COLUMNS)


def history_frame(findings: Sequence[Finding]) -> pandas.DataFrame:
    def row(each: Finding) -> list[object]:
        figures = each.old_us, each.new_us, each.ratio, each.change, each.stands
        runs = each.old.run_id, each.new.run_id, "; ".join(each.changed)
        return [each.name, each.implementation, _time(each.new), *figures, *runs]

    columns = "task implementation started old_us new_us ratio change stands old_run_id new_run_id"
    return pandas.DataFrame(map(row, findings), columns=[*columns.split(), "differences"])


def _time(run: Run) -> pandas.Timestamp:
    return pandas.Timestamp(run.started_ms, unit="ms", tz="UTC")
