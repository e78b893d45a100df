"""The report and the plots."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.kit import TINY

HOSTILE = "=1+1 <img src=x onerror=\"document.title='run'\"></svg></details> [a](b) \x1b[31m"
SLEEPS = "def reference(x):\n    time.sleep(len(x) / 1000)\n    return x * 2\n"


def words_in(svg):
    return [each.text for each in ElementTree.parse(svg).iter() if each.tag.endswith("text")]


@pytest.mark.integration
@pytest.mark.slow
def test_the_page_ranks_runs_and_keeps_users_text_as_text(cli, quick, task_file, browser):
    sizes = "task.shape.n=2,40,10"
    runs = quick("-m", *task_file(SLEEPS, name="<b>&.py"), sizes, f"label={HOSTILE}").lines
    quick(*task_file(f"def reference(x):\n    assert x.is_meta, {HOSTILE!r}\n    return x"))
    assert cli("report").status == 0
    browser.get(Path("report.html").absolute().as_uri())

    def texts(selector):
        return [
            e.get_attribute("textContent") for e in browser.find_elements("css selector", selector)
        ]

    assert texts("summary b")[:3] == [f"<b>& n={n} fp32" for n in (40, 10, 2)]
    assert texts("code")[0] == f"harness replay {runs[1]['run_id']}"
    assert texts("summary .chip")[0] == HOSTILE.replace("\x1b", "\\x1b")
    assert "<img src=x" in texts("summary")[3]
    assert (texts("img, script, link"), browser.title) == ([], "Experiment headroom")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_the_ranking_also_comes_as_markdown_and_csv(cli, quick):
    run = quick(*TINY, f"label={HOSTILE}").run
    assert [cli("report", "--out", name).status for name in ("r.md", "r.csv")] == [0, 0]
    assert "\\<img" in Path("r.md").read_text()
    [row] = csv.DictReader(Path("r.csv").read_text().splitlines())
    assert (row["label"][:5], "\x1b" in row["label"]) == ("'=1+1", False)
    left_us = run["metrics"]["time_us"] - run["metrics"]["floor_us"]
    assert float(row["recoverable_us"]) == pytest.approx(left_us)


def test_two_ids_give_a_comparison(cli, quick):
    ids = [quick(*TINY).run["run_id"] for _ in range(2)]
    assert cli("report", *ids, "--out", "new/c.html").status == 0
    assert (
        f"run {ids[0][:8]} (old) against run {ids[1][:8]} (new)" in Path("new/c.html").read_text()
    )


def test_a_report_needs_runs_and_overwrites_no_other_kind_of_file(cli):
    assert cli("report").refused("no runs")
    assert cli("report", "--out", "kernel.py").refused("must end in")


@pytest.mark.slow
def test_a_sweep_logs_its_plots_against_the_size_that_it_varies(cli, quick):
    runs = quick("-m", *TINY, "task.shape.rows=4,16", "task.dtype=bf16,fp32").lines
    [parent] = [r for r in cli("runs", "--json").lines if r["run_id"] == runs[0]["tags"]["sweep"]]
    folder = Path(".harness/artifacts", parent["run_id"], "artifacts")
    assert {"rows", "4", "16", "dtype=bf16", "dtype=fp32", "floor"} <= set(
        words_in(folder / "time.svg")
    )
    assert {"T1", "T2", "T3", "T4"} <= set(words_in(folder / "headroom.svg"))


def test_a_task_without_flops_has_a_plot_and_a_trace_too(quick):
    shape = "task.shape={tokens:8,vocab:64,hidden:16}"
    run = quick("task=embedding", shape, "incumbent=[eager,library]").run
    folder = Path(".harness/journal", run["tags"]["journal_id"], "artifacts")
    assert {"GB/s", "eager", "library"} <= {w.split()[0] for w in words_in(folder / "roofline.svg")}
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    spans = {event["name"]: event["dur"] for event in events if event["ph"] == "X"}
    assert spans == {name: run["metrics"][f"{name}.time_us"] for name in ("eager", "library")}


@pytest.mark.slow
def test_traffic_is_that_of_each_operator_or_fused_kernel_even_from_a_cache(quick):
    words = "task=expr", "task.expr=(x + y).sin() * 2", "task.inputs={x:[4096],y:[4096]}"
    for _ in range(2):
        metrics = quick(*words, "task.dtype=fp32", "incumbent=[eager,compile]").run["metrics"]
        assert (metrics["eager.bytes"], metrics["compile.bytes"]) == (7 * 4096 * 4, 3 * 4096 * 4)
