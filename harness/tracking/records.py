"""One home's runs: its journal and its MLflow store, read and written as one."""

import contextlib
import dataclasses
import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from harness.model.codec import decode
from harness.model.errors import BadInput, Failure, explain, unknown
from harness.model.files import files_in
from harness.model.measurement import Measurement
from harness.model.run import Run
from harness.model.spec import Spec, require_known_format
from harness.tracking import connection
from harness.tracking.folders import home_folder, homes_with, remember_home
from harness.tracking.journal import Entry, Journal
from harness.tracking.store import Store

T = TypeVar("T")


class StoreError(Failure):
    """MLflow could not be reached, or refused."""


class Records:
    def __init__(
        self, warn: Callable[[str], None], home: Path | None = None, uploads: bool = True
    ) -> None:
        self.home = home or home_folder()
        self.journal = Journal(self.home)
        self._warn = warn
        self.uploads = uploads

    @functools.cached_property
    def _store(self) -> Store:
        return Store(self.home)

    @contextlib.contextmanager
    def store(self) -> Iterator[Store]:
        try:
            yield self._store
        except BadInput:
            raise
        except Exception as error:  # MLflow passes on the errors of every driver beneath it
            cause = " ".join(explain(error, 300).split())
            cause = re.sub(r"://[^/\s]*@", "://", cause)
            raise StoreError(f"MLflow at {connection.shown_uri(self.home)}: {cause}") from error

    def log(self, entry: Entry, into: str | None = None) -> Run:
        self.journal.add(entry)
        return self._publish(entry.run, into)

    def update(self, run: Run, files: dict[str, bytes] | None = None) -> Run:
        self.journal.update(run, files)
        return self._publish(run, None)

    def _publish(self, run: Run, into: str | None) -> Run:
        """A store that fails costs one wait and one warning. The journal has the run."""
        remember_home(run.run_id, self.home)
        if self.uploads:
            try:
                return self.upload(run, into)
            except (StoreError, BadInput) as error:
                self.uploads = False
                self._warn(f"{error}\nRuns are kept in the journal. `harness sync` uploads them.")
        return _as_journalled(run)

    def upload(self, run: Run, into: str | None = None) -> Run:
        with self.store() as store:
            uploaded = store.upload(run, self.journal.artifacts(run.run_id), into)
        for run_id in uploaded.ids:
            remember_home(run_id, self.home)
        return uploaded

    def pending(self) -> list[Run]:
        """The journal's runs that the store lacks, oldest first, so that links can be followed."""
        done: set[str] = set()
        if connection.exists(self.home):
            with self.store() as store:
                done = store.uploaded()
        return self.journalled(without=done)

    def journalled(self, without: set[str]) -> list[Run]:
        runs = []
        for journal_id in set(self.journal.ids()) - without:
            try:
                runs.append(self.journal.run(journal_id))
            except BadInput as error:
                self._warn(f"{error} That run is left out.")
        return sorted(runs, key=lambda run: (run.started_ms, not run.is_sweep))

    def runs(self, experiment: str | None = None, limit: int | None = None) -> list[Run]:
        """Newest first. The journal stands in for a store that is missing or down."""
        stored = self._ask(lambda store: (store.runs(experiment, limit), store.experiments()))
        if stored is None:
            every = [_as_journalled(run) for run in reversed(self.journalled(set()))]
            runs = [run for run in every if experiment in (None, run.experiment)][:limit]
            names = {run.experiment for run in every}
        else:
            runs, names = stored[0], set(stored[1].values())
        if experiment is not None and names and experiment not in names:
            raise unknown("experiment", experiment, names)
        return runs

    def every(self, experiment: str | None = None) -> list[Run]:
        """The store's runs, and those that have not reached it."""
        stored = self.runs(experiment)
        uploaded = self._ask(Store.uploaded) or set()
        unsent = self.journalled(without=uploaded | {run.journal_id for run in stored})
        return [*stored, *(_as_journalled(r) for r in unsent if experiment in (None, r.experiment))]

    def points(self, sweep: Run) -> list[Run]:
        """In the order in which they ran."""
        if stored := self._ask(lambda store: store.runs(sweep=sweep.run_id)):
            return stored[::-1]
        runs = self.journalled(set())
        return [_as_journalled(run) for run in runs if run.tags.get("sweep") in sweep.ids]

    def matches(self, prefix: str) -> list[Run]:
        stored = self._ask(lambda store: store.find(prefix)) or []
        unsent = set(self.journal.ids(prefix)) - {run.journal_id for run in stored}
        return [*stored, *(_as_journalled(self.journal.run(each)) for each in sorted(unsent))]

    def files(self, run: Run) -> dict[str, bytes]:
        if self.journal.has(run.journal_id):
            return files_in(self.journal.artifacts(run.journal_id))
        with self.store() as store:
            return store.files(run.run_id)

    def spec(self, run: Run) -> Spec | None:
        return self._record(run, "spec.json", Spec)

    def measurement(self, run: Run) -> Measurement | None:
        return self._record(run, "measurement.json", Measurement)

    def _record(self, run: Run, name: str, kind: type[T]) -> T | None:
        path = self.journal.artifacts(run.journal_id) / name
        at_hand = self.journal.has(run.journal_id) and path.exists()
        data = path.read_bytes() if at_hand else self.files(run).get(name)
        if data is None:
            return None
        try:
            stored = json.loads(data)
            require_known_format(stored.get("format_version", 1))
            return decode(kind, stored)
        except (ValueError, TypeError, AttributeError) as error:
            raise BadInput(f"cannot read {name} of run {run.run_id}: {error}") from error

    def _ask(self, question: Callable[[Store], T]) -> T | None:
        """None if there is no store yet, or it is down and the journal can stand in."""
        if not (self.uploads and connection.exists(self.home)):
            return None
        try:
            with self.store() as store:
                return question(store)
        except StoreError as error:
            if not self.journal.ids():
                raise
            self.uploads = False
            self._warn(f"{error}\nOnly the journal is read.")
            return None


def find_run(text: str, warn: Callable[[str], None]) -> tuple[Records, Run]:
    """The run with this id or unique prefix, here or in a home that this user has logged to."""
    prefix = text.strip().lower()
    if not re.fullmatch(r"[0-9a-f]{1,32}", prefix):
        raise BadInput(f"{text!r} is not a run id. `harness runs` lists them.")
    here = Records(warn)
    found = {run.journal_id: (here, run) for run in here.matches(prefix)}
    if not here.journal.has(next(iter(found), "")) and not os.environ.get("HARNESS_HOME"):
        for home in set(homes_with(prefix)) - {here.home}:
            there = Records(warn, home)
            found |= {run.journal_id: (there, run) for run in there.matches(prefix)}
    if not found:
        where = connection.shown_uri(here.home)
        raise BadInput(f"no run's id starts with {prefix} in {where}. `harness runs` lists them.")
    if len(found) > 1:
        ids = ", ".join(sorted(run.run_id for _, run in found.values())[:4])
        raise BadInput(f"{prefix} is ambiguous: it fits {len(found)} runs, such as {ids}.")
    return next(iter(found.values()))


def _as_journalled(run: Run) -> Run:
    return dataclasses.replace(run, tags=run.tags | {"journal_id": run.run_id})
