"""Opens MLflow: the store that MLFLOW_TRACKING_URI names, or an embedded one in the home."""

import contextlib
import logging
import os
import re
import sqlite3
import urllib.parse
from pathlib import Path
from typing import TYPE_CHECKING

from harness.system.files import replacing, write_atomically
from harness.system.locks import file_lock

if TYPE_CHECKING:
    from mlflow import MlflowClient

MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow's own defaults wait four minutes for a server that is down. And its retry of a request
    # that was merely slow would create a run twice.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "6",
}
_PROBE_S = 3
_WITHOUT_A_SERVER = ("file", "sqlite", "postgresql", "mysql", "mssql")
_BUSY = re.compile(
    r"\b(429|50[0234])\b|TEMPORARILY_UNAVAILABLE|REQUEST_LIMIT_EXCEEDED|database is locked|deadlock"
)
_UNREACHABLE = re.compile(r"timed out|timeout(?!_s)|connection|name resolution", re.IGNORECASE)


def named_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def tracking_uri(home: Path) -> str:
    # Unquoted, a ? or a %41 in the path would open another database.
    return named_uri() or f"sqlite:///{urllib.parse.quote(str(home / 'mlflow.db'))}"


def shown_uri(home: Path) -> str:
    """Returns the store's address for messages, and so without credentials."""
    if uri := named_uri():
        scheme, slashes, rest = uri.partition("://")
        address = rest if rest.startswith("/") else rest.rpartition("@")[2]
        return scheme + slashes + address.partition("?")[0]
    return str(home / "mlflow.db")


def exists(home: Path) -> bool:
    database = sqlite_file(home)
    return database is None or database.exists()


def artifact_root(home: Path) -> Path | None:
    """Returns the folder for artifacts, or None where a server decides.

    MLflow's own choice would be ./mlruns.
    """
    uri = named_uri()
    scheme = re.match(r"([a-z]+)[\w+.-]*:|databricks", uri or "")
    if scheme and scheme[1] not in _WITHOUT_A_SERVER:
        return None
    return (_sqlite_path(uri).parent if uri and uri.startswith("sqlite") else home) / "artifacts"


def import_mlflow() -> None:
    """Imports MLflow.

    That takes seconds, so it is worth doing while torch is imported elsewhere.
    """
    for name, value in MLFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("urllib3").setLevel(logging.ERROR)


def connect(home: Path) -> "MlflowClient":
    import_mlflow()
    from mlflow import MlflowClient

    uri, database = tracking_uri(home), sqlite_file(home)
    if database is None:
        if uri.startswith(("postgresql", "mysql")):
            _require_database(uri)
        return MlflowClient(uri)
    # Two processes that create one store at once can ruin it.
    with file_lock(Path(f"{database}.lock")):
        if is_new := not (database.exists() and database.stat().st_size):
            _create(database)
        follow_move(home)
        client = MlflowClient(uri)
        if is_new:
            # In a notebook, MLflow may still be connected to a store that was deleted.
            client._tracking_client.store.engine.dispose()
        return client


def sqlite_file(home: Path) -> Path | None:
    uri = tracking_uri(home)
    return _sqlite_path(uri) if uri.startswith("sqlite") else None


def is_busy(error: Exception) -> bool:
    """Says whether the store answered, and may well take the same request in a moment."""
    return bool(_BUSY.search(_cause(error))) and not is_unreachable(error)


def is_unreachable(error: Exception) -> bool:
    return bool(_UNREACHABLE.search(re.sub(r"\w*ConnectionPool", "", _cause(error))))


def _cause(error: Exception) -> str:
    """Returns an error's text without the statement that a database echoes.

    That statement holds the run's own words.
    """
    return f"{getattr(error, 'error_code', '')} {error}".partition("[SQL:")[0]


def is_merely_slow(error: Exception) -> bool:
    """Says whether a request timed out on a server that is still answering."""
    uri = named_uri() or ""
    if not (uri.startswith("http") and re.search("timed out|timeout", str(error), re.IGNORECASE)):
        return False
    import requests

    try:
        return requests.get(f"{uri.rstrip('/')}/health", timeout=_PROBE_S).status_code < 500
    except requests.RequestException:
        return False


def _create(database: Path) -> None:
    """Creates the embedded store under another name, and then moves it into place.

    A store whose creation was killed can never be opened.
    """
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with replacing(database) as draft:
        # Without a root of ours, the default experiment would point at ./mlruns.
        root = (database.parent / "artifacts").as_uri()
        SqlAlchemyStore(f"sqlite:///{urllib.parse.quote(str(draft))}", root).engine.dispose()


def _require_database(uri: str) -> None:
    """Connects once, so that a database that is down raises at once.

    MLflow would try for a minute and a half, and log the URI each time.
    """
    import sqlalchemy

    options = {"connect_args": {"connect_timeout": _PROBE_S}, "poolclass": sqlalchemy.NullPool}
    sqlalchemy.create_engine(uri, **options).connect().close()


def _sqlite_path(uri: str) -> Path:
    return Path(urllib.parse.unquote(uri.partition(":///")[2].partition("?")[0])).absolute()


def follow_move(home: Path) -> None:
    """Corrects the embedded store's artifact paths if its home has moved.

    MLflow stores absolute artifact paths, and a moved or copied home would lose them.
    """
    note, now = home / "location", (home / "artifacts").as_uri()
    before = note.read_text(errors="replace") if note.exists() else None
    if before == now or named_uri():
        return
    if before and (home / "mlflow.db").exists():
        with contextlib.closing(sqlite3.connect(home / "mlflow.db")) as database, database:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                database.execute(
                    f"UPDATE {table} SET {column} = :now || substr({column}, length(:before) + 1) "
                    f"WHERE substr({column}, 1, length(:before)) = :before",
                    {"now": now, "before": before},
                )
    write_atomically(note, now)
