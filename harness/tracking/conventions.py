"""What MLflow's own client would take from its surroundings: experiment, parent and source."""

import contextlib
import getpass
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.system.provenance import git_state
from harness.tracking.connection import connect, named_uri

PARENT = "mlflow.parentRunId"
SOURCE_TAGS = (
    "mlflow.user",
    "mlflow.source.name",
    "mlflow.source.type",
    "mlflow.source.git.commit",
    "mlflow.source.git.branch",
)


@dataclass(frozen=True)
class Context:
    experiment: str | None = None
    parent: str | None = None  # the active run's id


def source_tags() -> dict[str, str]:
    """Returns MLflow's tags for the user, the program and the commit.

    The git tags are those of the current folder.
    """
    user = None
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    program = Path(sys.argv[0] if sys.argv else "").name.replace("__main__.py", "harness")
    values = user, program, "LOCAL", *git_state(Path.cwd())
    return {key: text for key, text in zip(SOURCE_TAGS, values, strict=True) if text}


def context_of(home: Path, warn: Callable[[str], None]) -> Context:
    # Only a program that has imported MLflow can have an active run.
    fluent = sys.modules.get("mlflow.tracking.fluent")
    active = getattr(fluent, "active_run", lambda: None)()
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or None
    number = active.info.experiment_id if active else os.environ.get("MLFLOW_EXPERIMENT_ID")
    if not number:
        return Context(name)
    # `mlflow.set_experiment` exports the variable, for the program's own store.
    chosen = None if active else getattr(fluent, "_active_experiment_id", None)
    if chosen == number and not named_uri():
        return Context(_name_in_own_store(number) or name)
    what = "the active MLflow run" if active else f"MLFLOW_EXPERIMENT_ID={number}"
    try:
        client = connect(home)
        if active:
            client.get_run(active.info.run_id)
        stored_name = client.get_experiment(number).name
    except Exception:  # MLflow passes on the errors of every driver beneath it
        warn(f"{what} was not found in the harness's store. MLFLOW_TRACKING_URI names the store.")
        return Context(name)
    if name not in (None, stored_name) and not active:
        warn(f"{what} is {stored_name}, and overrules MLFLOW_EXPERIMENT_NAME.")
    return Context(stored_name, active.info.run_id if active else None)


def _name_in_own_store(number: str) -> str | None:
    with contextlib.suppress(Exception):  # MLflow passes on the errors of every driver beneath it
        return str(sys.modules["mlflow"].get_experiment(number).name)
    return None
