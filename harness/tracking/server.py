"""Runs MLflow's server for one store, on loopback, in its light configuration."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness.system.errors import BadInput, Failure
from harness.tracking.connection import MLFLOW_DEFAULTS, artifact_root, tracking_uri

_LOOPBACK = "127.0.0.1"
_USUAL_PORT = 5000
_START_S = 120.0
_ANSWER_S = 5.0


@contextlib.contextmanager
def serving(home: Path, port: int | None) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Runs the server, and yields its address and process.

    Without a port, it takes 5000 or else any free one.
    """
    port = _free_port(port)
    root = artifact_root(home)
    assert root
    command = [sys.executable, "-m", "mlflow", "server", f"--host={_LOOPBACK}", f"--port={port}"]
    command += ["--workers=1", "--no-serve-artifacts", f"--default-artifact-root={root.as_uri()}"]
    variables = MLFLOW_DEFAULTS | {
        **os.environ,
        # Not an argument: it may hold a password, and anyone can list a process's arguments.
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(home),
        # Its job runners take 3 GB.
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
    }
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            if not _comes_up(process, port):
                log.seek(0)
                said = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise Failure(f"MLflow's server did not start. {said}")
            yield f"http://{_LOOPBACK}:{port}", process
        finally:
            _stop(process)


def _free_port(wanted: int | None) -> int:
    for port in [_USUAL_PORT, 0] if wanted is None else [wanted]:
        with socket.socket() as probe, contextlib.suppress(OSError, OverflowError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((_LOOPBACK, port))
            return int(probe.getsockname()[1])
    raise BadInput(f"port {wanted} is taken or not allowed. Name another, or leave out --port.")


def _comes_up(process: subprocess.Popen[bytes], port: int) -> bool:
    deadline = time.monotonic() + _START_S
    while process.poll() is None and time.monotonic() < deadline:
        if is_healthy(port):
            return True
        time.sleep(0.2)
    return False


def is_healthy(port: int) -> bool:
    """Says whether MLflow answers on the port. Another program may have taken it meanwhile."""
    connection = http.client.HTTPConnection(_LOOPBACK, port, timeout=_ANSWER_S)
    with contextlib.closing(connection):
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Stops the server, with the web workers that it started."""
    for how in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, how)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
