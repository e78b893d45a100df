"""Pages and views tell their runs apart, and chart what was swept."""

import dataclasses
import json
import re

from harness.analysis.summary import summary_of
from harness.core.run import Run
from harness.report.description import description_of
from harness.report.page import report_html
from harness.report.plots.sweep import sweep_plots
from harness.tracking.views import _regions, _shapes, _tiers


def run(task="gemm", shape=None, time_us=20.0, **params):
    shape = {f"shape.{dim}": size for dim, size in (shape or {"m": 8}).items()}
    params = {"task": task, "device": "card", **{k: str(v) for k, v in shape.items()}, **params}
    metrics = (
        shape
        | {"floor_us": 10.0, "bytes": 64}
        | ({"time_us": time_us, "headroom": 2} if time_us else {})
    )
    tags = {"status": "ok", "tier": "T3", "bound": "memory"}
    return Run(json.dumps(params), f"{task} {shape}", "e", 0, 0, params, metrics, tags)


def charted(view):
    return [(each["xaxis"]["key"], each["yaxis"]["key"]) for each in view["compareRunCharts"]]


def test_each_row_of_a_report_over_two_cards_names_its_card():
    runs = [run(device="NVIDIA H100"), run(device="NVIDIA H200")]
    page = report_html("two", runs, lambda _: None, summary_of({}))
    assert re.findall(r'quiet"> device=(NVIDIA H\d00)', page) == ["NVIDIA H100", "NVIDIA H200"]


def test_a_legend_names_the_default_setting_and_keeps_the_end_of_a_long_one():
    key = "env.inductor.coordinate_descent_check_all_directions"
    settings = {}, {key: "true"}, {key: "false"}
    runs = [run(shape={"m": m}, **each) for m in (8, 16) for each in settings]
    words = " ".join(re.findall(r">([^<]+)</text>", sweep_plots(runs)["time.svg"]))
    assert all(each in words for each in ("=(default)", "=true", "=false"))


def test_time_against_shape_charts_the_swept_sizes_of_one_task_where_tasks_share_a_name():
    gemms = [run(shape={"m": m, "k": 4}) for m in (8, 16, 32)]
    view = _shapes([*gemms, *(run("topk", {"k": k}) for k in (1, 2))])
    assert view["searchFilter"] == "metrics.time_us > 0 and params.task = 'gemm'"
    assert {x for x, _ in charted(view)} == {"shape.m", "floor_us"}


def test_a_projected_sweep_charts_its_floors():
    view = _shapes([run(shape={"m": m}, time_us=None) for m in (8, 16)])
    assert view["searchFilter"] == "metrics.floor_us > 0"
    assert charted(view) == [("shape.m", "floor_us")]


def test_caveats_stand_beside_the_headroom_and_regions_are_in_the_rankings_order():
    assert _tiers([run()], False)["selectedColumns"][1:3] == [
        "metrics.`headroom`",
        "tags.`caveats`",
    ]
    region = dataclasses.replace(run(), metrics={"to_gain_us": 3, "kernel_us": 1})
    assert _regions([region])["orderByKey"] == "metrics.`to_gain_us`"


def test_a_description_has_no_empty_label(judge):
    tags = judge("run = lambda x: x").run["tags"]
    said = description_of(Run(tags=tags, params={"candidate": "kernel"}), can_replay=True)
    assert ("**Wrong:**" in said, "**:**" in said) == (True, False)
