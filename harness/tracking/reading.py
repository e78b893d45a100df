"""What can be asked of a store, and the quick way to ask it of an SQLite one.

Importing MLflow takes seconds, and it lists 10,000 runs in half a minute. Its tables are read here
directly, which is safe while it is held to one minor version.
"""

import contextlib
import sqlite3
import urllib.parse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from harness.core.run import DESCRIPTION, Run

_WAIT_S = 60
_HAS_TAG = "r.run_uuid IN (SELECT run_uuid FROM tags WHERE key = '{}' AND {})"
_OURS = _HAS_TAG.format("journal_id", "value != ''")


class Reader(Protocol):
    def created_ms(self) -> int | None:
        """Returns when the store was made, if it says."""

    def experiments(self) -> dict[str, str]:
        """Returns the experiments' names by their ids."""

    def runs(
        self, experiment: str | None = None, limit: int | None = None, sweep: str | None = None
    ) -> list[Run]:
        """Returns the harness's runs, newest first."""

    def judged(self, source_sha256: str) -> list[Run]:
        """Returns the runs of the task with that code in which a candidate has a time."""

    def find(self, prefix: str) -> list[Run]:
        """Returns the runs that have, or once had, an id with this hexadecimal prefix."""

    def uploaded(self) -> dict[str, float]:
        """Returns when each run ended, by its journal id.

        That is -1 if it is not whole, and infinity if it was deleted.
        """


def visible(tags: dict[str, str]) -> dict[str, str]:
    return {k: v for k, v in tags.items() if not k.startswith("mlflow.") or k == DESCRIPTION}


class SqliteReader:
    def __init__(self, database: Path) -> None:
        self._uri = f"file:{urllib.parse.quote(str(database))}?mode=rw"

    def created_ms(self) -> int | None:
        query = "SELECT max(creation_time) FROM experiments WHERE experiment_id = 0"
        with self._opened() as database:
            created: int | None = database.execute(query).fetchone()[0]
        return created

    def experiments(self) -> dict[str, str]:
        query = "SELECT experiment_id, name FROM experiments WHERE lifecycle_stage = 'active'"
        with self._opened() as database:
            return {str(number): name for number, name in database.execute(query)}

    def runs(
        self, experiment: str | None = None, limit: int | None = None, sweep: str | None = None
    ) -> list[Run]:
        which = _HAS_TAG.format("sweep", "value = :sweep") if sweep else _OURS
        which += " AND (:experiment IS NULL OR e.name = :experiment)"
        return self._select(which, {"sweep": sweep, "experiment": experiment}, limit)

    def judged(self, source_sha256: str) -> list[Run]:
        timed = "SELECT run_uuid FROM latest_metrics WHERE key = 'candidate.time_us'"
        which = f"{_HAS_TAG.format('source.sha256', 'value = :sha')} AND r.run_uuid IN ({timed})"
        return self._select(which, {"sha": source_sha256}, None)

    def find(self, prefix: str) -> list[Run]:
        by_tags = [
            _HAS_TAG.format("journal_id", "value LIKE :prefix"),
            _HAS_TAG.format("former_ids", "',' || value LIKE '%,' || :prefix"),
        ]
        which = f"({' OR '.join(['r.run_uuid LIKE :prefix', *by_tags])})"
        return self._select(which, {"prefix": f"{prefix}%"}, None)

    def uploaded(self) -> dict[str, float]:
        query = """
            SELECT t.value, CASE r.status WHEN 'RUNNING' THEN -1 ELSE r.end_time END,
                r.lifecycle_stage = 'active'
            FROM tags t JOIN runs r USING (run_uuid)
            WHERE t.key = 'journal_id'
            ORDER BY 3 DESC, 2"""
        with self._opened() as database:
            rows = database.execute(query).fetchall()
        return {id_: (ended or 0) if active else float("inf") for id_, ended, active in rows}

    def _select(self, which: str, values: dict[str, Any], limit: int | None) -> list[Run]:
        chosen = f"""
            SELECT r.run_uuid, r.name, e.name, r.start_time, r.end_time
            FROM runs r JOIN experiments e USING (experiment_id)
            WHERE r.lifecycle_stage = 'active' AND e.lifecycle_stage = 'active' AND {which}
            ORDER BY r.start_time DESC, r.run_uuid LIMIT {min(limit or -1, 2**62)}"""
        parts: dict[str, dict[str, dict[str, Any]]] = {}
        with self._opened() as database:
            database.execute("BEGIN")  # so that all four queries see the same runs
            rows = database.execute(chosen, values).fetchall()
            for table in ("params", "latest_metrics", "tags"):
                query = f"SELECT run_uuid, key, value FROM {table} WHERE run_uuid IN "
                query += f"(SELECT run_uuid FROM ({chosen}))"
                by_run = parts[table] = defaultdict(dict)
                for run_id, key, value in database.execute(query, values):
                    by_run[run_id][key] = value
        params, metrics, tags = parts.values()
        return [
            Run(
                id_, name, experiment, started, ended, params[id_], metrics[id_], visible(tags[id_])
            )
            for id_, name, experiment, started, ended in rows
        ]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        with contextlib.closing(sqlite3.connect(self._uri, _WAIT_S, uri=True)) as database:
            yield database
