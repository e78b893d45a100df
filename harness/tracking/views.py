"""Prepared views for MLflow's UI, stored as experiment tags.

MLflow does not document their format, so a test opens each of them in a browser.
"""

import json
import re
import time
from collections.abc import Sequence
from typing import Any

from harness.analysis.compilers import slowdowns_in
from harness.core.run import DESCRIPTION, Run
from harness.tracking.store import Store

ViewState = dict[str, Any]

_BY_NAME = {"orderByKey": "tags.`mlflow.runName`", "orderByAsc": True}
_TIMED = {"searchFilter": "metrics.time_us > 0"}
_SLOWDOWN = "compiler.slowdown_pct"
_TAG_CHARACTERS = 5000  # of an experiment's tag, which also limits these two
_MOST_CHARTS = 8
_MOST_COLUMNS = 24
_PIXELS_A_CHARACTER = 7


def prepare_views(store: Store, experiment_id: str, runs: Sequence[Run]) -> dict[str, str]:
    """Stores the views, and returns each one's address below the server's, by title.

    They are fitted to the runs there now.
    """
    runs = [run for run in runs if run.floor_us]
    has_slowdowns = _log_slowdowns(store, runs)
    views = {
        "tiers": ("Tier table", _tiers(runs)),
        "shapes": ("Time against shape", _shapes(runs)),
        "compilers": ("Compilers side by side", _compilers(runs, has_slowdowns)),
    }
    if any("region" in run.params for run in runs):
        views["regions"] = "Regions by time to gain", _regions(runs)
    links = {}
    for key, (title, state) in views.items():
        state |= {"runsHiddenMode": "SHOW_ALL"}
        view = {"name": title, "createdAt": int(time.time() * 1e3), "state": json.dumps(state)}
        tag = f"mlflow.sharedViewState.harness-{key}"
        store.client.set_experiment_tag(experiment_id, tag, json.dumps(view))
        query = f"viewStateShareKey=harness-{key}&workflowType=machine_learning"
        charts = "&compareRunsMode=CHART" if "compareRunCharts" in state else ""
        links[title] = f"/#/experiments/{experiment_id}/runs?{query}{charts}"
    _describe(store, experiment_id, links)
    return links


def _log_slowdowns(store: Store, runs: Sequence[Run]) -> bool:
    """Logs each run's worst slowdown under a later compiler, and says whether any has one.

    The UI cannot divide one run's time by another's.
    """
    from mlflow.entities import Metric, RunTag

    slowdowns = list(slowdowns_in(runs))
    for each in slowdowns:
        tags = {"compiler.slowest": each.implementation, "compiler.baseline": each.baseline.run_id}
        if each.run.metrics.get(_SLOWDOWN) != each.percent or tags.items() - each.run.tags.items():
            metric = Metric(_SLOWDOWN, each.percent, int(time.time() * 1e3), 0)
            store.client.log_batch(
                each.run.run_id, [metric], [], [RunTag(*t) for t in tags.items()]
            )
    return bool(slowdowns)


def _describe(store: Store, experiment_id: str, links: dict[str, str]) -> None:
    """Puts links to the views into the experiment's description.

    The UI forgets a view on going back or reloading, and these links bring it back.
    """
    before = store.client.get_experiment(experiment_id).tags.get(DESCRIPTION, "")
    theirs = re.sub(r"Views: \[.*viewStateShareKey=harness-.*\n*", "", before)
    line = " · ".join(f"[{title}]({path})" for title, path in links.items())
    text = f"Views: {line}\n\n{theirs}".strip()
    if len(text) <= _TAG_CHARACTERS:
        store.client.set_experiment_tag(experiment_id, DESCRIPTION, text)


def _tiers(runs: Sequence[Run]) -> ViewState:
    columns = ["tags.tier", "metrics.headroom", "metrics.time_us", "metrics.floor_us"]
    columns += ["tags.best", "tags.bound", "tags.caveats"]
    columns += [f"params.{key}" for key in _varying(runs, ("device", "hardware", "label", "torch"))]
    if any(run.speedup for run in runs):
        columns.append("metrics.candidate.speedup")
    columns += [
        f"tags.{key}" for key in ("candidate.status", "gate") if any(key in r.tags for r in runs)
    ]
    if any(run.status != "ok" for run in runs):
        columns.append("tags.status")
    # In any order but by date, the UI shows a sweep's points without unfolding their parent.
    order = {"orderByKey": "metrics.`headroom`", "orderByAsc": False}
    return _table(runs, columns) | order | {"searchFilter": "metrics.floor_us > 0"}


def _regions(runs: Sequence[Run]) -> ViewState:
    columns = ["metrics.kernel_us", "metrics.switch_us", "metrics.calls", "tags.best", "tags.tier"]
    order = {"orderByKey": "metrics.`kernel_us`", "orderByAsc": False}
    return _table(runs, [*columns, "tags.modules"]) | order | {"searchFilter": "metrics.calls > 0"}


def _shapes(runs: Sequence[Run]) -> ViewState:
    timed = [run for run in runs if run.time_us]
    dims = sorted({key for run in timed for key in run.metrics if key.startswith("shape.")})
    tasks = [[r for r in timed if r.params["task"] == t] for t in {r.params["task"] for r in timed}]
    swept = sorted({dim for runs_of_task in tasks for dim in _varying(runs_of_task, dims)})
    shown = {"deleted": False, "isGenerated": False}
    charts = [
        {
            "uuid": f"{x}-{y}",
            "type": "SCATTER",
            "metricSectionId": "shapes",
            "xaxis": {"key": x, "type": "METRIC"},
            "yaxis": {"key": y, "type": "METRIC"},
            **shown,
        }
        for x in (*swept, "floor_us")
        for y in ("time_us", "headroom")
    ]
    section = {"uuid": "shapes", "name": "Time against shape", "display": True, "columns": 2}
    return {
        **_BY_NAME,
        **_TIMED,
        "compareRunSections": [{**section, **shown, "isReordered": True}],
        "compareRunCharts": charts[:_MOST_CHARTS],
        "isAccordionReordered": True,
    }


def _compilers(runs: Sequence[Run], has_slowdowns: bool) -> ViewState:
    """Returns the view of compilers as a table, with the worst slowdown first.

    Bar charts cut their labels short.
    """
    timed = [run for run in runs if run.time_us]
    keys = sorted({key for run in timed for key in [*run.params, *run.metrics]})
    settings = [key for key in keys if key.startswith(("env.vars.", "env.inductor."))]
    columns = [f"params.{key}" for key in _varying(timed, ["device", "timer", *settings])]
    times = [f"metrics.{key}" for key in keys if key.partition(".")[2] == "time_us"]
    first = [f"metrics.{_SLOWDOWN}", "tags.compiler.slowest"] if has_slowdowns else []
    worst_first = {"orderByKey": f"metrics.`{_SLOWDOWN}`", "orderByAsc": False}
    order = worst_first if has_slowdowns else _BY_NAME
    return _table(timed, [*first, "tags.compiler", *columns, "tags.tier", *times]) | order | _TIMED


def _table(runs: Sequence[Run], names: list[str]) -> ViewState:
    def width(texts: list[str], margin: int) -> int:
        return min(520, margin + _PIXELS_A_CHARACTER * max(map(len, texts), default=0))

    widths = {}
    for kind, _, key in (name.partition(".") for name in names[:_MOST_COLUMNS]):
        texts = [] if kind == "metrics" else [getattr(run, kind).get(key, "") for run in runs]
        widths[f"{kind}.`{key}`"] = width([key, *texts], margin=50)
    every = {"attributes.`Run Name`": width([run.name for run in runs], margin=60), **widths}
    return {"selectedColumns": list(widths), "columnOrder": list(every), "columnWidths": every}


def _varying(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if len({run.params.get(key) for run in runs}) > 1]
