"""A change in the harness, its calibration or a built-in task is never taken for another."""

import dataclasses
import hashlib
import json
import subprocess

import pytest

from harness.analysis.compare.changes import compare
from harness.analysis.compare.pairing import pair_by
from harness.core.run import Run
from harness.engine.tasks.catalogue import CATALOGUE
from harness.report.comparison import comparison_markdown
from harness.system.provenance import VERSION
from tests.kit import CEILINGS, ROOT, TINY, measurement_of, timed

TAGS = {"harness.version": "1.0", "harness.commit": "a" * 40, "calibration": "v1-a"}
TAGS |= {"source.sha256": "b" * 64, "tier": "T4"}


def test_every_run_of_a_sweep_says_what_made_it(cli, quick):
    good, refused = quick("-m", *TINY, "task.shape.rows=8,0").lines
    every = cli("runs", "--json").lines
    assert [run["tags"]["harness.version"] for run in every] == [VERSION] * 3
    texts = json.dumps({"softmax.py": (CATALOGUE / "softmax.py").read_text()})
    assert good["tags"]["source.sha256"] == hashlib.sha256(texts.encode()).hexdigest()
    assert (good["tags"]["calibration"][:3], "calibration" in refused["tags"]) == ("v1-", False)
    metrics = good["metrics"]
    assert metrics["recoverable_us"] == pytest.approx(metrics["time_us"] - metrics["floor_us"])
    if (ROOT / ".git").exists():
        head = subprocess.check_output(["git", "-C", ROOT, "rev-parse", "HEAD"], text=True)
        assert good["tags"]["harness.commit"].removesuffix("+edited") == head.strip()


def test_a_calibration_keeps_its_name_as_peaks_join_it():
    more = dataclasses.replace(CEILINGS, flops_per_s=CEILINGS.flops_per_s | {"fp8": 1e15})
    renewed = dataclasses.replace(CEILINGS, bytes_per_s={"read": 1.01e12})
    assert CEILINGS.calibration == more.calibration != renewed.calibration


def report(old_tags, new_tags):
    runs = [
        Run(torch, "gemm", "", at, None, {"torch": torch}, {"time_us": 9, "floor_us": 1}, tags)
        for at, (torch, tags) in enumerate([("2.12", old_tags), ("2.13", new_tags)])
    ]
    [pairing] = pair_by(runs, "torch", None, False)
    return comparison_markdown(
        compare(pairing, lambda _: measurement_of([timed("eager", 9)]), 0.02)
    )


@pytest.mark.parametrize(
    ("change", "differs", "warning"),
    [
        ({"harness.version": "1.1"}, "harness.version: 1.0 → 1.1", "The harness differs"),
        ({"harness.commit": "c" * 40 + "+edited"}, "→ cccccccccccc+edited", "The harness differs"),
        ({"source.sha256": "d" * 64}, "source.sha256", "task's code differs"),
        ({"calibration": "v1-b", "tier": "T3"}, "v1-a → v1-b", "different calibrations"),
    ],
)
def test_a_comparison_names_the_change_and_warns(change, differs, warning):
    text = report(TAGS, TAGS | change)
    assert (differs in text, warning in text) == (True, True), text
    assert "Warning" not in report(TAGS, TAGS)


def test_a_run_without_a_version_is_from_the_first_release():
    assert "harness.version: 0.1.0 → 1.0" in report({}, TAGS)
