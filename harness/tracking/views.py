"""Prepared views for MLflow's UI, stored as experiment tags.

MLflow does not document their format, so a test opens each of them in a browser.
"""

import itertools
import json
import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from harness.analysis.compilers import slowdowns_in
from harness.analysis.summary import PARTIAL, Partial, partial_among
from harness.core.run import DESCRIPTION, Run
from harness.system.text import markdown_facts
from harness.tracking.store import Store

ViewState = dict[str, Any]

_BY_NAME = {"orderByKey": "tags.`mlflow.runName`", "orderByAsc": True}
# Runs that failed have no metric, and a sweep's parent has no params.
_POINTS = "params.seed != ''"
_SLOWDOWN = "compiler.slowdown_pct"
_TAG_CHARACTERS = 5000  # of an experiment's tag, which also limits these two
_MOST_CHARTS = 8
_MOST_COLUMNS = 24
# MLflow's own panels leave a table about 830 pixels of a laptop's 1,440.
_PIXELS_A_CHARACTER, _WIDEST_PIXELS = 7, 270


def prepare_views(store: Store, experiment_id: str, runs: Sequence[Run]) -> dict[str, str]:
    """Stores the views, and returns each one's address below the server's, by title.

    They are fitted to the runs there now.
    """
    entrants = [run for run in runs if run.tags.get("kind") == "entrant"]
    has_slowdowns = _log_slowdowns(store, [run for run in runs if not run.is_summary])
    has_failures = any(run.status == "failed" and not run.is_summary for run in runs)
    partial = partial_among(runs)
    runs = [run for run in runs if run.floor_us]
    views = {
        "tiers": ("Tier table", _tiers(runs, has_failures)),
        "shapes": ("Time against shape", _shapes(runs)),
        "compilers": ("Compilers side by side", _compilers(runs, has_slowdowns)),
    }
    if any("region" in run.params for run in runs):
        views["regions"] = "Regions by time to gain", _regions(runs)
    if entrants:
        views["entrants"] = "Entrants", _entrants(entrants)
    links = {}
    for key, (title, state) in views.items():
        state |= {"runsHiddenMode": "SHOW_ALL"}
        view = {"name": title, "createdAt": int(time.time() * 1e3), "state": json.dumps(state)}
        tag = f"mlflow.sharedViewState.harness-{key}"
        store.client.set_experiment_tag(experiment_id, tag, json.dumps(view))
        query = f"viewStateShareKey=harness-{key}&workflowType=machine_learning"
        charts = "&compareRunsMode=CHART" if "compareRunCharts" in state else ""
        links[title] = f"/#/experiments/{experiment_id}/runs?{query}{charts}"
    _describe(store, experiment_id, links, partial)
    return links


def _log_slowdowns(store: Store, runs: Sequence[Run]) -> bool:
    """Logs each run's largest change under a later compiler, and says whether any has one.

    The UI cannot divide one run's time by another's.
    """
    from mlflow.entities import Metric, RunTag

    slowdowns = list(slowdowns_in(runs))
    for each in slowdowns:
        tags = {"compiler.slowest": each.implementation, "compiler.baseline": each.baseline.run_id}
        tags |= {"compiler.broken": ",".join(each.broken)} if each.broken else {}
        if each.run.metrics.get(_SLOWDOWN) != each.percent or tags.items() - each.run.tags.items():
            now_ms = int(time.time() * 1e3)
            metrics = [] if each.percent is None else [Metric(_SLOWDOWN, each.percent, now_ms, 0)]
            store.client.log_batch(each.run.run_id, metrics, [], [RunTag(*t) for t in tags.items()])
    return bool(slowdowns)


def _describe(
    store: Store, experiment_id: str, links: dict[str, str], partial: list[Partial]
) -> None:
    """Puts links to the views into the experiment's description, and says what they lack.

    The UI forgets a view on going back or reloading, and these links bring it back.
    """
    before = store.client.get_experiment(experiment_id).tags.get(DESCRIPTION, "")
    theirs = re.sub(r"Views: \[.*viewStateShareKey=harness-.*\n*", "", before)
    line = " · ".join(f"[{title}]({path})" for title, path in links.items())
    line += "".join(f" · {said}" for said in markdown_facts((PARTIAL, str(e)) for e in partial[:3]))
    text = f"Views: {line}\n\n{theirs}".strip()
    if len(text) <= _TAG_CHARACTERS:
        store.client.set_experiment_tag(experiment_id, DESCRIPTION, text)


def _tiers(runs: Sequence[Run], has_failures: bool) -> ViewState:
    columns = ["tags.tier", "metrics.headroom", "tags.caveats"]
    columns += [f"params.{key}" for key in _varying(runs, ("device", "hardware", "label", "torch"))]
    columns += ["metrics.time_us", "metrics.floor_us", "tags.best", "tags.bound"]
    if any(run.speedup for run in runs):
        columns.append("metrics.candidate.speedup")
    columns += [
        f"tags.{key}" for key in ("candidate.status", "gate") if any(key in r.tags for r in runs)
    ]
    if has_failures or any(run.status != "ok" for run in runs):
        columns.insert(columns.index("tags.caveats") + 1, "tags.status")
    # In any order but by date, the UI shows a sweep's points without unfolding their parent.
    order = {"orderByKey": "metrics.`headroom`", "orderByAsc": False}
    return (
        _table(runs, columns)
        | order
        | {"searchFilter": _POINTS if has_failures else "metrics.floor_us > 0"}
    )


def _regions(runs: Sequence[Run]) -> ViewState:
    columns = ["metrics.kernel_us", "metrics.switch_us", "metrics.calls", "tags.best", "tags.tier"]
    columns.append("tags.caveats")
    key = "to_gain_us" if any("to_gain_us" in run.metrics for run in runs) else "kernel_us"
    columns = list(dict.fromkeys([f"metrics.{key}", *columns]))
    order = {"orderByKey": f"metrics.`{key}`", "orderByAsc": False}
    return _table(runs, [*columns, "tags.modules"]) | order | {"searchFilter": "metrics.calls > 0"}


def _entrants(runs: Sequence[Run]) -> ViewState:
    keys = "rank", "correct_pct", "fast_1_pct", "speedup_geomean", "recovered_pct"
    order = {"orderByKey": "metrics.`rank`", "orderByAsc": True}
    columns = [*(f"metrics.{key}" for key in keys), "tags.leaderboard"]
    return _table(runs, columns) | order | {"searchFilter": "metrics.rank > 0"}


def _shapes(runs: Sequence[Run]) -> ViewState:
    timed = [run for run in runs if run.time_us] or runs
    is_timed = any(run.time_us for run in timed)
    tasks = [[r for r in timed if r.params["task"] == t] for t in {r.params["task"] for r in timed}]
    only, shown_filter = _only_task(tasks), f"metrics.{'time_us' if is_timed else 'floor_us'} > 0"
    if only:
        tasks, shown_filter = [only], f"{shown_filter} and params.task = '{only[0].params['task']}'"
    dims = sorted({key for run in timed for key in run.metrics if key.startswith("shape.")})
    values = Counter[str]()
    for own in tasks:
        values |= Counter({dim: len({run.params.get(dim) for run in own}) for dim in dims})
    swept = [dim for dim, count in values.most_common() if count > 1]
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
        for y in (("time_us", "headroom") if is_timed else ("floor_us",))
        for x in (*swept, "floor_us")
        if x != y
    ]
    section = {"uuid": "shapes", "name": "Time against shape", "display": True, "columns": 2}
    return {
        **_BY_NAME,
        "searchFilter": shown_filter,
        "compareRunSections": [{**section, **shown, "isReordered": True}],
        "compareRunCharts": charts[:_MOST_CHARTS],
        "isAccordionReordered": True,
    }


def _only_task(tasks: list[list[Run]]) -> list[Run]:
    """Returns the runs of the task with the most shapes, if tasks would share an axis like `k`."""
    names = [{key for key in own[0].metrics if key.startswith("shape.")} for own in tasks]
    most = max(tasks, key=lambda own: (len({run.name for run in own}), own[0].name), default=[])
    name = most[0].params["task"] if most else "'"
    is_swept = len({run.name for run in most}) > 1
    is_shared = any(a & b for a, b in itertools.combinations(names, 2))
    return most if is_swept and is_shared and "'" not in name else []


def _compilers(runs: Sequence[Run], has_slowdowns: bool) -> ViewState:
    """Returns the view of compilers as a table, with the worst slowdown first.

    Bar charts cut their labels short.
    """
    timed = [run for run in runs if run.time_us]
    keys = sorted({key for run in timed for key in [*run.params, *run.metrics]})
    settings = [key for key in keys if key.startswith(("env.vars.", "env.inductor."))]
    columns = [f"params.{key}" for key in _varying(timed, ["device", "timer", *settings])]
    times = [f"metrics.{key}" for key in keys if key.partition(".")[2] == "time_us"]
    change = f"metrics.{_SLOWDOWN}", "tags.compiler.broken", "tags.compiler.slowest"
    if len({run.tags.get("compiler") for run in timed}) > 1:
        columns.append("tags.compiler")
    columns += [*(change if has_slowdowns else ()), "tags.compiler", "tags.tier", "tags.caveats"]
    worst_first = {"orderByKey": f"metrics.`{_SLOWDOWN}`", "orderByAsc": False}
    order = worst_first if has_slowdowns else _BY_NAME
    shown = {"searchFilter": f"{_POINTS} and tags.status != 'projected'"}
    return _table(timed, list(dict.fromkeys([*columns, *times]))) | order | shown


def _table(runs: Sequence[Run], names: list[str]) -> ViewState:
    def width(texts: list[str], margin: int) -> int:
        return min(_WIDEST_PIXELS, margin + _PIXELS_A_CHARACTER * max(map(len, texts), default=0))

    widths = {}
    for kind, _, key in (name.partition(".") for name in names[:_MOST_COLUMNS]):
        texts = [] if kind == "metrics" else [getattr(run, kind).get(key, "") for run in runs]
        widths[f"{kind}.`{key}`"] = width([key, *texts], margin=50)
    every = {"attributes.`Run Name`": width([run.name for run in runs], margin=60), **widths}
    return {"selectedColumns": list(widths), "columnOrder": list(every), "columnWidths": every}


def _varying(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if len({run.params.get(key) for run in runs}) > 1]
