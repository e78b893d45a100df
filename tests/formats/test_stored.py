"""Each format's home and export must open, replay and compare in every later release."""

import zipfile
from pathlib import Path

import pytest

from harness.core.spec import FORMAT_VERSION
from tests.kit import mlflow_client

pytestmark = [pytest.mark.integration, pytest.mark.slow]

HERE = Path(__file__).parent
ON_THIS_TORCH = "env.torch=null", "env.triton=null", "--trust", "--json"


@pytest.mark.parametrize("kind", ["home", "export"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_what_was_stored_still_opens_replays_and_compares(bare, move_to, version, kind):
    if kind == "home":
        with zipfile.ZipFile(HERE / f"home-{version}.zip") as archive:
            archive.extractall(".harness")
    else:
        move_to(".")
        assert bare("import", HERE / f"export-{version}.zip").status == 0
    runs = bare("runs", "--json").lines
    by_label = {run["params"].get("label"): run for run in runs}
    assert len(runs) == 5
    assert "spec.json" in {
        a.path for a in mlflow_client().list_artifacts(by_label["judged"]["run_id"])
    }

    [on_gpu] = [run for run in runs if "H100" in run["params"].get("device", "")]
    assert "T4, headroom 1.0" in bare("show", on_gpu["run_id"]).out
    assert (
        bare("compare", on_gpu["run_id"], on_gpu["run_id"], "--json").run["tags"]["library.change"]
        == "same"
    )
    judged = bare("replay", by_label["judged"]["run_id"], *ON_THIS_TORCH).run
    assert (judged["tags"]["gate"], judged["metrics"]["gate.reference_us"]) == ("pass", 5e6)

    sweep = by_label["swept"]["tags"]["sweep"]
    again = bare("replay", sweep, *ON_THIS_TORCH).lines[0]["tags"]["sweep"]
    assert len(bare("compare", sweep, again, "--mixed", "--json").lines) == 2
    assert bare(f"resume={sweep}", "--trust").status == bare("report").status == 0
