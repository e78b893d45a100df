"""Notices a run whose tags were edited in MLflow, so that they contradict its figures."""

import dataclasses
from collections.abc import Callable

from harness.core.figures import short_id
from harness.core.results import BAD_STATUSES
from harness.core.run import Run
from harness.core.tiers import tier_of
from harness.tracking.journal import Journal

_STORES_OWN = ("journal_id", "sweep", "replay_of", "mlflow.note.content")


def without_edits(runs: list[Run], journal: Journal, warn: Callable[[str], None]) -> list[Run]:
    """Returns the runs with any edited tags restored from the journal.

    An edited run that the journal lacks is left out.
    """
    sound = []
    for run in runs:
        if not (tag := _edited_tag(run)):
            sound.append(run)
            continue
        said = f"the tag {tag} of run {short_id(run)} was changed in MLflow"
        if journal.has(run.journal_id):
            links = {key: text for key, text in run.tags.items() if key in _STORES_OWN}
            sound.append(dataclasses.replace(run, tags=journal.run(run.journal_id).tags | links))
            warn(f"{said}, so its tags are read from the journal.")
        else:
            warn(f"{said} and contradicts its figures, so the run is left out.")
    return sound


def _edited_tag(run: Run) -> str | None:
    """Returns the name of the first tag that contradicts the run's figures, if any does."""
    tags, metrics = run.tags, run.metrics
    if run.is_summary or run.ended_ms is None or not run.params.keys() | metrics.keys():
        return None
    likely = metrics.get("likely_us", 0) / (run.floor_us or 1)
    headrooms = {
        "tier": run.headroom,
        "torch_tier": metrics.get("torch_headroom"),
        "likely_tier": likely,
    }
    judged = (
        ["ok"]
        if "candidate.time_us" in metrics
        else [*BAD_STATUSES, *(() if "gate" in tags else [None])]
    )
    gated = ["pass", "fail"] if "gate.reference_us" in metrics else [None, "fail"]
    sound = {
        "kind": "planned_points" not in metrics and "entrant" not in run.params,
        "status": run.status in ("ok", "projected", "failed", "not_applicable"),
        **{
            key: tags.get(key) == (tier_of(each) if each else None)
            for key, each in headrooms.items()
        },
        "best": metrics.get(f"{tags.get('best')}.time_us") == run.time_us,
        "torch_best": "torch_headroom" in metrics or "torch_best" not in tags,
        "ceilings": "ceilings" in tags or not run.floor_us,
        "error": "error" in tags or run.status != "failed",
        "candidate.status": tags.get("candidate.status") in judged,
        "gate": tags.get("gate") in gated,
    }
    return next((key for key, is_sound in sound.items() if not is_sound), None)
