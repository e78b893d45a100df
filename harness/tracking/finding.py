"""Finds a run by its id, or the start of one."""

import os
import re
from collections.abc import Callable

from harness.core.run import Run
from harness.system.errors import BadInput
from harness.tracking import connection
from harness.tracking.homes import homes_with
from harness.tracking.records import Records


def find_run(text: str, warn: Callable[[str], None]) -> tuple[Records, Run]:
    """Finds the run with this id or unique prefix, here or in any home that this user logged to."""
    prefix = text.strip().lower()
    if counted_back := re.fullmatch(r"latest(?:~([0-9]{1,9}))?", prefix):
        return _latest(int(counted_back[1] or 0), warn)
    if not re.fullmatch(r"[0-9a-f]{1,32}", prefix):
        raise BadInput(f"{text!r} is not a run id. `harness runs` lists them.")
    here = Records(warn)
    matches = {run.journal_id: (here, run) for run in here.matches(prefix)}
    if not here.journal.has(next(iter(matches), "")) and not os.environ.get("HARNESS_HOME"):
        for home in set(homes_with(prefix)) - {here.home}:
            there = Records(warn, home)
            matches |= {run.journal_id: (there, run) for run in there.matches(prefix)}
    if not matches:
        where = connection.shown_uri(here.home)
        raise BadInput(f"no run's id starts with {prefix} in {where}. `harness runs` lists them.")
    if len(matches) > 1:
        ids = ", ".join(sorted(run.run_id for _, run in matches.values())[:4])
        raise BadInput(f"{prefix} is ambiguous: it fits {len(matches)} runs, such as {ids}.")
    return next(iter(matches.values()))


def _latest(back: int, warn: Callable[[str], None]) -> tuple[Records, Run]:
    """Finds the latest run, or the one that is `back` before it.

    A sweep counts as one, and only once it has ended.
    """
    here, experiment = Records(warn), os.environ.get("MLFLOW_EXPERIMENT_NAME") or None
    ended = (run for run in here.every(experiment) if run.ended_ms and "sweep" not in run.tags)
    whole = [run for run in ended if run.is_sweep or not run.is_summary]
    if back >= len(whole):
        where = connection.shown_uri(here.home)
        raise BadInput(f"there is no latest~{back}: {where} has {len(whole)} runs and sweeps.")
    return here, sorted(whole, key=lambda run: -run.started_ms)[back]


def runs_named(text: str, warn: Callable[[str], None]) -> list[Run]:
    """Returns the run with this id or, for a sweep, its points."""
    records, run = find_run(text, warn)
    return records.points(run) if run.is_sweep else [run]
