"""Writes the journal's runs to an MLflow store, and reads runs back."""

import base64
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.core.run import DESCRIPTION, Run
from harness.system.errors import BadInput
from harness.system.files import files_in
from harness.system.locks import file_lock
from harness.tracking.connection import artifact_root, connect
from harness.tracking.conventions import PARENT, SOURCE_TAGS
from harness.tracking.reading import visible

# Tags that hold another run's id. In a store they hold that store's id for it.
_LINKS = ("sweep", "replay_of")
_THEIRS = (DESCRIPTION, *SOURCE_TAGS)
# Artifacts can go missing, so the Spec is also kept in tags. The UI hides tags of this prefix.
_SPEC_TAG = "mlflow.harness.spec."
_DESCRIBED = "mlflow.harness.description.sha256"
_TAG_CHARACTERS = 5000
_MOST_SPEC_TAGS = 40
_PAGE = 250  # more could outlast a request's time limit
_MOST_EXPERIMENTS = 100  # in one search, on Databricks
_ACTIVE, _ALL = 1, 3  # mlflow.entities.ViewType


class Store:
    def __init__(self, home: Path) -> None:
        self._home = home
        self.client = connect(home)
        self._names: dict[str, str] = {}
        self._ids: dict[str, str] = {}  # this store's, by the ids that links name

    def upload(self, run: Run, artifacts: Path, into: str | None, reopens: bool) -> Run:
        """Writes a run to the store, and returns it as stored.

        It can be repeated: a run that the store has is completed, or left as it is. `into` is a run
        that already exists and is to become this one. With `reopens`, a sweep that is under way
        again replaces one that has ended.
        """
        run = _in_utf8(run)
        with file_lock(self._home / "upload.lock"):
            existing = self._only(run.run_id)
            ends_ms = run.ended_ms or (sys.maxsize if reopens else 0)
            if existing and _ended_ms(existing) >= ends_ms:
                return self._run(existing)
            stored = existing or (self.client.get_run(into) if into else self._create(run))
            tags = self._write(run, artifacts, stored)
        info = stored.info
        experiment = self._experiment_name(info.experiment_id)
        return dataclasses.replace(
            run, run_id=info.run_id, experiment=experiment, tags=visible(tags)
        )

    def _only(self, journal_id: str) -> Any:
        """Returns the stored run with that journal id, if any, and deletes its empty twins.

        A request that was given up on can still create a run, which stays empty.
        """
        twins = self._search(f"tags.journal_id = '{journal_id}'", _ALL)
        twins.sort(
            key=lambda each: (not (each.data.params or each.data.metrics), _is_deleted(each))
        )
        for twin in twins[1:]:
            if twin.info.status == "RUNNING" and not _is_deleted(twin):
                self.client.delete_tag(twin.info.run_id, "journal_id")
                self.client.delete_run(twin.info.run_id)
        return twins[0] if twins else None

    def _write(self, run: Run, artifacts: Path, stored: Any) -> dict[str, str]:
        from mlflow.entities import Metric, Param, RunTag

        run_id = stored.info.run_id
        # What `mlflow run` or a person has put there stands.
        theirs = {key: text for key, text in stored.data.tags.items() if key in _THEIRS}
        if _digest(theirs.get(DESCRIPTION, "")) == stored.data.tags.get(_DESCRIBED):
            del theirs[DESCRIPTION]  # it is ours, and a ranking's changes
        if said := run.tags.get(DESCRIPTION):
            theirs[_DESCRIBED] = _digest(said)
        tags = run.tags | theirs | self._links(run) | _spec_tags(artifacts / "spec.json")
        tags |= {"journal_id": run.run_id, "mlflow.runName": run.name}
        if stored.info.status != "RUNNING":
            self.client.update_run(run_id, "RUNNING")
        for outdated in {"status", "error"} & set(stored.data.tags) - set(tags):
            self.client.delete_tag(run_id, outdated)
        at_ms = run.ended_ms or run.started_ms
        self.client.log_batch(
            run_id,
            [Metric(key, value, at_ms, 0) for key, value in run.metrics.items()],
            [Param(*item) for item in run.params.items()],
            [RunTag(*item) for item in tags.items()],
        )
        if any(artifacts.glob("*")):
            self.client.log_artifacts(run_id, str(artifacts))
        # Last, since it is what marks the upload as complete.
        if run.ended_ms is not None:
            status = "FAILED" if run.status == "failed" else "FINISHED"
            self.client.set_terminated(run_id, status, run.ended_ms)
        return tags

    def _create(self, run: Run) -> Any:
        name = run.experiment
        experiment_id = self.experiment_id(name) or self._create_experiment(name)
        tags = {"journal_id": run.run_id}
        return self.client.create_run(experiment_id, run.started_ms, tags, run.name)

    def _create_experiment(self, name: str) -> str:
        from mlflow import MlflowException

        root = artifact_root(self._home)
        # Without this tag the UI opens on its views for language models.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        try:
            return str(self.client.create_experiment(name, root.as_uri() if root else None, tags))
        except MlflowException:
            if made_meanwhile := self.experiment_id(name):
                return made_meanwhile
            raise

    def experiment_id(self, name: str) -> str | None:
        experiment = self.client.get_experiment_by_name(name)
        if experiment and experiment.lifecycle_stage != "active":
            raise BadInput(
                f"the experiment {name!r} was deleted, which blocks its name. Restore it with "
                f"`mlflow experiments restore -x {experiment.experiment_id}`, or use another."
            )
        return experiment.experiment_id if experiment else None

    def experiment_of(self, run_id: str) -> str:
        return self._experiment_name(self.client.get_run(run_id).info.experiment_id)

    def created_ms(self) -> int | None:
        """Returns when the store's default experiment was made, which cannot be deleted."""
        default = self.client.get_experiment_by_name("Default")
        return default.creation_time if default else None

    def experiments(self, view: int = _ACTIVE) -> dict[str, str]:
        stored = _pages(lambda token: self.client.search_experiments(view, page_token=token))
        names = {each.experiment_id: each.name for each in stored}
        self._names |= names
        return names

    def _links(self, run: Run) -> dict[str, str]:
        links = {}
        for tag in _LINKS:
            target = run.tags.get(tag, "")
            if (
                target.isalnum()
                and target not in self._ids
                and (matches := self.find(target, True))
            ):
                self._ids[target] = matches[0].run_id
            if target in self._ids:
                links[tag] = self._ids[target]
        if "sweep" in links:
            links[PARENT] = links["sweep"]
        return links

    def find(self, prefix: str, first: bool = False) -> list[Run]:
        matches: dict[str, Run] = {}
        for key in ("attributes.run_id", "tags.journal_id", "tags.former_ids"):
            anywhere = "%" if key == "tags.former_ids" else ""
            runs = map(self._run, self._search(f"{key} LIKE '{anywhere}{prefix}%'"))
            matches |= {r.run_id: r for r in runs if any(i.startswith(prefix) for i in r.ids)}
            if matches and first:
                break
        return list(matches.values())

    def runs(
        self, experiment: str | None = None, limit: int | None = None, sweep: str | None = None
    ) -> list[Run]:
        query = f"tags.sweep = '{sweep}'" if sweep else "tags.journal_id != ''"
        return [self._run(each) for each in self._search(query, _ACTIVE, limit, experiment)]

    def judged(self, source_sha256: str) -> list[Run]:
        query = f"tags.`source.sha256` = '{source_sha256}' AND metrics.`candidate.time_us` > 0"
        return [self._run(each) for each in self._search(query)] if source_sha256.isalnum() else []

    def uploaded(self) -> dict[str, float]:
        stored = sorted(self._search("tags.journal_id != ''", _ALL), key=_ended_ms)
        return {each.data.tags["journal_id"]: _ended_ms(each) for each in stored}

    def files(self, run_id: str) -> dict[str, bytes]:
        """Returns those of a run's artifacts that can still be reached."""
        files = {}
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Exception):
            self.client.download_artifacts(run_id, "", folder)
            files = files_in(Path(folder))
        tags = self.client.get_run(run_id).data.tags
        keys = itertools.takewhile(
            tags.__contains__, (f"{_SPEC_TAG}{i}" for i in itertools.count())
        )
        if "spec.json" not in files and (packed := "".join(tags[key] for key in keys)):
            files["spec.json"] = zlib.decompress(base64.b64decode(packed))
        return files

    def _search(
        self,
        query: str,
        view: int = _ACTIVE,
        limit: int | None = None,
        experiment: str | None = None,
    ) -> list[Any]:
        ids = [id_ for id_, name in self.experiments(view).items() if experiment in (None, name)]
        size, matches = min(limit or _PAGE, _PAGE), list[Any]()
        for start in range(0, len(ids), _MOST_EXPERIMENTS):
            some = ids[start : start + _MOST_EXPERIMENTS]
            search = functools.partial(self.client.search_runs, some, query, view, size, None)
            matches += itertools.islice(_pages(search), limit)
        return sorted(matches, key=lambda each: -(each.info.start_time or 0))[:limit]

    def _experiment_name(self, experiment_id: str) -> str:
        return self._names.get(experiment_id) or self.experiments()[experiment_id]

    def _run(self, stored: Any) -> Run:
        info, data = stored.info, stored.data
        return Run(
            run_id=info.run_id,
            name=info.run_name,
            experiment=self._experiment_name(info.experiment_id),
            started_ms=info.start_time,
            ended_ms=info.end_time,
            params=dict(data.params),
            metrics=dict(data.metrics),
            tags=visible(data.tags),
        )


def _in_utf8(run: Run) -> Run:
    """Returns the run with all its texts in UTF-8.

    A file's name may be in another encoding, which no store takes.
    """

    def plain(text: str) -> str:
        return text.encode(errors="backslashreplace").decode()

    params, tags = (
        {key: plain(text) for key, text in each.items()} for each in (run.params, run.tags)
    )
    return dataclasses.replace(run, name=plain(run.name), params=params, tags=tags)


def _pages(fetch: Any) -> Iterator[Any]:
    page = fetch(None)
    yield from page
    while page.token:
        page = fetch(page.token)
        yield from page


def _is_deleted(stored: Any) -> bool:
    return bool(stored.info.lifecycle_stage != "active")


def _ended_ms(stored: Any) -> float:
    """Returns when a stored run ended, or a negative number if it is not whole.

    A run that was deleted ends at infinity, so it stays deleted.
    """
    if _is_deleted(stored):
        return math.inf
    return -1 if stored.info.status == "RUNNING" else stored.info.end_time or 0


def _digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode()).hexdigest()


def _spec_tags(path: Path) -> dict[str, str]:
    packed = base64.b64encode(zlib.compress(path.read_bytes())).decode() if path.exists() else ""
    parts = [packed[at : at + _TAG_CHARACTERS] for at in range(0, len(packed), _TAG_CHARACTERS)]
    if len(parts) > _MOST_SPEC_TAGS:
        return {}
    return {f"{_SPEC_TAG}{index}": part for index, part in enumerate(parts)}
