"""One home's runs: its journal and its MLflow store, read and written as one."""

import contextlib
import dataclasses
import functools
import json
import math
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from harness.core.codec import decode
from harness.core.measurement import Measurement
from harness.core.run import Run
from harness.core.spec import Spec, require_known_format
from harness.system.errors import BadInput, Failure, explain, unknown
from harness.system.files import files_in
from harness.system.folders import home_folder
from harness.tracking import connection
from harness.tracking.edits import without_edits
from harness.tracking.homes import remember_home
from harness.tracking.journal import Entry, Journal, Unsaved
from harness.tracking.reading import Reader, SqliteReader, visible
from harness.tracking.receipts import Receipts
from harness.tracking.store import Store
from harness.tracking.sweeps import SweepLog, last_attempts
from harness.tracking.unfinished import RunLock, unfinished_ids

T = TypeVar("T")


KEPT = "Runs are kept in the journal. `harness sync` uploads them."
_PAUSES_S = 0.3, 0.7, 2.0  # before each further attempt


class StoreError(Failure):
    """MLflow could not be reached, or refused."""

    refused = False  # this one run, which says nothing about the next


def is_outage(error: Exception) -> bool:
    """Says whether the next upload would fail too."""
    return isinstance(error, StoreError) and not error.refused


class Records:
    def __init__(
        self, warn: Callable[[str], None], home: Path | None = None, uploads: bool = True
    ) -> None:
        self.home = home or home_folder()
        self.journal = Journal(self.home)
        self.warn, self.uploads = warn, uploads
        self.is_down = False
        self._recovered: list[Run] | None = None

    @functools.cached_property
    def _store(self) -> Store:
        return Store(self.home)

    @contextlib.contextmanager
    def store(self) -> Iterator[Store]:
        with self._explaining():
            yield self._store

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (BadInput, StoreError):
            raise
        except Exception as error:  # MLflow passes on the errors of every driver beneath it
            where, cause = connection.shown_uri(self.home), " ".join(explain(error, 300).split())
            raise StoreError(f"MLflow at {where}: {cause}") from error

    def _patiently(self, action: Callable[[], T]) -> T:
        """Does something with the store, and turns its errors into StoreError.

        A server that is busy gets more attempts, and one that is down does not.
        """
        with self._explaining():
            for pause_s in _PAUSES_S:
                try:
                    return action()
                except Exception as error:
                    if connection.is_busy(error):
                        time.sleep(pause_s)
                    elif not connection.is_merely_slow(error):
                        raise
            return action()

    def log(self, entry: Entry, into: str | None = None) -> Run:
        """Journals a run, uploads it if it can, and returns it as stored.

        A store that fails costs one wait and one warning. The journal has the run.
        """
        self.journal.add(entry)
        remember_home(entry.run.run_id, self.home)
        if self.uploads and not self.is_down:
            try:
                return self.upload(entry.run, into)
            except (StoreError, BadInput) as error:
                self.is_down = is_outage(error)
                self.warn(f"{error}\n{KEPT}")
        return as_journalled(entry.run)

    def upload(self, run: Run, into: str | None = None) -> Run:
        artifacts, done = self.journal.artifacts(run.run_id), False
        with self.store() as store:
            if run.ended_ms is None:
                run = self.journal.run(run.run_id)  # it may have ended since it was read
            # Someone else's sweep may have ended since it was exported.
            reopens = self.journal.is_own(run.run_id)
            own = self.lock_run(run.run_id)  # None for a sweep that is under way
            try:
                uploaded = self._patiently(lambda: store.upload(run, artifacts, into, reopens))
                done = True
            except BadInput:
                done = True  # nothing was begun
                raise
            except StoreError as error:
                done = error.refused = self._answers_despite(error)
                raise
            finally:
                if own:
                    own.release(done)
        for run_id in uploaded.ids:
            remember_home(run_id, self.home)
        with contextlib.suppress(StoreError):
            self._receipts.add([run.run_id])
        return uploaded

    def _answers_despite(self, error: StoreError) -> bool:
        """Says whether the store still answers after that error.

        If so it has refused one run, and the next is worth trying.
        """
        if not isinstance(error.__cause__, Exception) or connection.is_unreachable(error.__cause__):
            return False
        try:
            self._store.created_ms()
        except Exception:
            return False
        return not connection.is_busy(error.__cause__) or "500" in str(error)

    @functools.cached_property
    def _receipts(self) -> Receipts:
        created_ms = self._read(lambda reader: reader.created_ms())
        return Receipts(self.home, f"{self._address} {created_ms}")

    def _held(self, reader: Reader) -> dict[str, float]:
        """Returns what `Reader.uploaded` does, with the runs that the store has since erased."""
        held, given = reader.uploaded(), self._receipts.ids()
        self._receipts.add(each for each in held.keys() - given if held[each] >= 0)
        return dict.fromkeys(given, math.inf) | held

    def erased(self) -> set[str]:
        """Returns the journal's runs that were uploaded, and that the store has since erased."""
        if not (self.uploads and connection.exists(self.home)):
            return set()
        held = self._read(lambda reader: reader.uploaded())
        return self._receipts.ids() & set(self.journal.ids()) - held.keys()

    def lock_run(self, journal_id: str, wait: bool = False) -> RunLock | None:
        """Marks the run as unfinished, and returns its lock, or None if a living process has it."""
        lock = RunLock(self.home, journal_id)
        if not lock.acquire(wait):
            return None
        lock.mark(self._address)
        return lock

    @property
    def _address(self) -> str:
        """The store's address. It is empty for the embedded store, which moves with its home."""
        return connection.shown_uri(self.home) if connection.named_uri() else ""

    def recover(self) -> list[Run]:
        """Ends and uploads what a killed process left unfinished. Gives what was uploaded."""
        if self._recovered is None:
            self._recovered = []
            try:
                for journal_id in unfinished_ids(self.home) if self.uploads else ():
                    with contextlib.suppress(OSError, BadInput, Unsaved):  # a read-only home
                        self._recover(journal_id, self._recovered)
            except StoreError as error:
                if is_outage(error):
                    self.is_down = True
                    self.warn(f"{error}\n{KEPT}")
        return self._recovered

    def _recover(self, journal_id: str, uploaded: list[Run]) -> None:
        left = RunLock(self.home, journal_id)
        if not left.acquire():
            return
        done = not self.journal.has(journal_id)
        try:
            run = self.journal.run(journal_id)
            sweep_log = SweepLog(self.journal, run)
            if run.ended_ms is None:
                self.journal.update(run := sweep_log.closed(sweep_log.runs()))
            if left.store == self._address:
                whole = self.uploaded_points(sweep_log)
                for each in (r for r in (run, *sweep_log.runs()) if r.run_id not in whole):
                    try:
                        uploaded.append(self.upload(each))
                    except StoreError as error:
                        if is_outage(error):
                            raise
                        self.warn(f"{error}\n{KEPT}")
                done = True
        finally:
            left.release(done)

    def uploaded_points(self, sweep_log: SweepLog) -> dict[str, Run]:
        """Returns a sweep's points that the store has whole or has erased, by journal id."""
        parents = (
            self._read(lambda reader: reader.find(sweep_log.parent.run_id))
            if sweep_log.total
            else []
        )
        stored = self._read(lambda reader: reader.runs(sweep=parents[0].run_id)) if parents else []
        whole = {each.journal_id: each for each in stored if each.ended_ms}
        missing = [run for run in sweep_log.runs() if run.run_id not in whole]
        if {run.run_id for run in missing} & self._receipts.ids():
            erased = self.erased()
            whole |= {run.run_id: as_journalled(run) for run in missing if run.run_id in erased}
        return whole

    def pending(self) -> list[Run]:
        """Returns the journal's runs that the store lacks.

        The oldest are first, so that links can be followed.
        """
        ended = self._read(self._held) if connection.exists(self.home) else {}
        runs = self.journalled(without=set())
        return [run for run in runs if (run.ended_ms or 0) > ended.get(run.run_id, -1)]

    def journalled(self, without: set[str]) -> list[Run]:
        runs = []
        for journal_id in set(self.journal.ids()) - without:
            try:
                runs.append(self.journal.run(journal_id))
            except BadInput as error:
                self.warn(f"{error} That run is left out.")
        return sorted(runs, key=lambda run: (run.started_ms, not run.is_sweep))

    def runs(self, experiment: str | None = None, limit: int | None = None) -> list[Run]:
        """Returns the stored runs, newest first.

        It warns of the journal's runs that the store has not been given.
        """
        runs = self._stored(experiment, limit)
        if limit != 1 and (unsent := self._unsent(runs, experiment)):
            which = (
                "1 run of this home is"
                if len(unsent) == 1
                else f"{len(unsent)} runs of this home are"
            )
            self.warn(f"{which} only in the journal, and left out. `harness sync` uploads them.")
        return runs

    def _unsent(self, stored: list[Run], experiment: str | None) -> list[Run]:
        known = {run.journal_id for run in stored if run.ended_ms}
        if set(self.journal.ids()) <= known or (held := self._ask(self._held)) is None:
            return []
        unsent = self.journalled(without=known | {each for each in held if held[each] >= 0})
        return [r for r in unsent if experiment in (None, r.experiment) and r.ended_ms]

    def _sound(self, runs: list[Run]) -> list[Run]:
        return without_edits(runs, self.journal, self.warn)

    def _stored(self, experiment: str | None, limit: int | None = None) -> list[Run]:
        """Returns the store's runs, newest first.

        The journal stands in for a store that is missing or down.
        """
        stored = self._ask(lambda store: (store.runs(experiment, limit), store.experiments()))
        if stored is None:
            every = [as_journalled(run) for run in reversed(self.journalled(set()))]
            runs = [run for run in every if experiment in (None, run.experiment)][:limit]
            names = {run.experiment for run in every}
        else:
            runs, names = self._sound(stored[0]), set(stored[1].values())
        if experiment is not None and names and experiment not in names:
            raise unknown("experiment", experiment, names)
        return runs

    def every(self, experiment: str | None = None) -> list[Run]:
        """Returns the store's runs, and those that have not reached it."""
        stored = self._stored(experiment)
        uploaded = self._ask(self._held) or {}
        unsent = self.journalled(without=set(uploaded) | {run.journal_id for run in stored})
        return [*stored, *(as_journalled(r) for r in unsent if experiment in (None, r.experiment))]

    def points(self, sweep: Run) -> list[Run]:
        """Returns the last attempt at each of a sweep's points, in the sweep's order.

        Those that have not been uploaded are among them.
        """
        stored = self._sound(self._ask(lambda reader: reader.runs(sweep=sweep.run_id)) or [])
        runs = {run.journal_id: run for run in reversed(stored)}
        if self.journal.has(sweep.journal_id):
            sweep_log = SweepLog(self.journal, dataclasses.replace(sweep, run_id=sweep.journal_id))
            missing = [run for run in sweep_log.runs() if run.run_id not in runs]
            if missing and stored:  # they may have been deleted there
                known = self._ask(self._held) or {}
                missing = [run for run in missing if run.run_id not in known]
            runs |= {run.run_id: as_journalled(run) for run in missing}
        last = last_attempts(list(runs.values()))
        return sorted(last, key=lambda run: run.tags.get("point", run.run_id).zfill(8))

    def judged(self, source_sha256: str) -> list[Run]:
        """Returns the stored runs of the task with that code in which a candidate has a time."""
        return self._sound(self._ask(lambda reader: reader.judged(source_sha256)) or [])

    def matches(self, prefix: str) -> list[Run]:
        stored = self._sound(self._ask(lambda store: store.find(prefix)) or [])
        unsent = set(self.journal.ids(prefix)) - {run.journal_id for run in stored}
        return [*stored, *(as_journalled(self.journal.run(each)) for each in sorted(unsent))]

    def files(self, run: Run) -> dict[str, bytes]:
        if self.journal.has(run.journal_id):
            return files_in(self.journal.artifacts(run.journal_id))
        with self.store() as store:
            return store.files(run.run_id)

    def spec(self, run: Run) -> Spec | None:
        return self._record(run, "spec.json", Spec)

    def measurement(self, run: Run) -> Measurement | None:
        return self._record(run, "measurement.json", Measurement)

    def readable_measurement(self, run: Run) -> Measurement | None:
        try:
            return self.measurement(run)
        except BadInput as error:
            self.warn(f"{error}. Its kernels are left out.")
            return None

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
        except (ValueError, TypeError, AttributeError, AssertionError) as error:
            raise BadInput(f"cannot read {name} of run {run.run_id}: {error}") from error

    def _read(self, question: Callable[[Reader], T]) -> T:
        database = connection.sqlite_file(self.home)
        if database is None or not (database.exists() and database.stat().st_size):
            return self._patiently(lambda: question(self._store))
        with contextlib.suppress(OSError, sqlite3.Error):  # a read-only home can still be read
            connection.follow_move(self.home)
        return self._patiently(lambda: question(SqliteReader(database)))

    def _ask(self, question: Callable[[Reader], T]) -> T | None:
        """Asks the store.

        Returns None if there is none yet, or it is down and the journal can stand in.
        """
        self.recover()
        if self.is_down or not (self.uploads and connection.exists(self.home)):
            return None
        try:
            return self._read(question)
        except StoreError as error:
            if not self.journal.ids():
                raise
            self.is_down = True
            self.warn(f"{error}\nOnly the journal is read.")
            return None


def as_journalled(run: Run) -> Run:
    return dataclasses.replace(run, tags=visible(run.tags) | {"journal_id": run.run_id})
