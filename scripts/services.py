"""Starts what a team has, on loopback, until Ctrl-C. Nothing is kept. Prints how to reach it.

    .venv/bin/python scripts/services.py server    # MLflow with PostgreSQL and served artifacts
    .venv/bin/python scripts/services.py slurm     # one node, with two make-believe GPUs

They need Debian's postgresql and the package psycopg2-binary, or slurmctld, slurmd, slurm-client
and munge.
"""

import contextlib
import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.tracking.server import is_healthy

HOST = "127.0.0.1"
_SERVER_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
}
_SLURM_CONF = """\
ClusterName=local
SlurmctldHost={node}({host})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
KillWait=2
GresTypes=gpu
NodeName={node} NodeAddr={host} CPUs=2 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES
PartitionName=brief Nodes=ALL MaxTime=1
"""


def two_free_ports() -> tuple[int, int]:
    """Returns two ports that nothing listens on. Both are held at once, so they differ."""
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def postgres_programs() -> Path | None:
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    return Path(found[-1]).parent if found[-1] else None


class Daemon:
    """A program that can be stopped and started again."""

    def __init__(self, command: list, ready: Callable[[], object], log: Path, **options) -> None:
        self._command, self._ready, self._log, self._options = command, ready, log, options

    def start(self) -> None:
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, start_new_session=True, **self._options
            )
        deadline = time.monotonic() + 120
        while not self._ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop(signal.SIGKILL)
                raise RuntimeError(f"{self._command[0]} did not start:\n{self._log.read_text()}")
            time.sleep(0.1)

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self, how: int = signal.SIGINT) -> None:
        if self.process.returncode is None:
            self.send(how)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
            self.send(signal.SIGKILL)
            self.process.wait()

    def __enter__(self) -> "Daemon":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex((HOST, port))


@contextlib.contextmanager
def server() -> Iterator[tuple[str, Daemon, str]]:
    """MLflow's address, its process, and its database's URI."""
    programs, (database_port, port) = postgres_programs(), two_free_ports()
    if programs is None:
        raise RuntimeError("PostgreSQL is not installed.")
    with tempfile.TemporaryDirectory(prefix="harness-server-") as name:
        folder = Path(name)
        owner = {"user": "postgres", "cwd": folder} if os.geteuid() == 0 else {}  # it refuses root
        if owner:
            shutil.chown(folder, "postgres")
        data = ["-D", folder / "data"]
        initdb = [programs / "initdb", *data, "--auth=trust", "--username=mlflow", "--no-sync"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **owner)
        where = ["-h", HOST, "-p", str(database_port)]
        postgres = [programs / "postgres", *data, *where, "-k", folder]
        uri = f"postgresql+psycopg2://mlflow@{HOST}:{database_port}/postgres"
        command = [sys.executable, "-m", "mlflow", "server", f"--host={HOST}", f"--port={port}"]
        command += ["--workers=1", f"--backend-store-uri={uri}", "--serve-artifacts"]
        command += [f"--artifacts-destination={folder / 'artifacts'}"]

        def accepts() -> bool:
            return not subprocess.run([programs / "pg_isready", "-q", *where]).returncode

        env = os.environ | _SERVER_SETTINGS
        with (
            Daemon(postgres, accepts, folder / "postgres.log", **owner),
            Daemon(
                command, lambda: is_healthy(port), folder / "mlflow.log", env=env, cwd=folder
            ) as mlflow,
        ):
            yield f"http://{HOST}:{port}", mlflow, uri


@contextlib.contextmanager
def slurm() -> Iterator[Path]:
    """The file for SLURM_CONF to name."""
    with tempfile.TemporaryDirectory(prefix="harness-slurm-") as name:
        folder, ports = Path(name), two_free_ports()
        conf, key, node = folder / "slurm.conf", folder / "key", socket.gethostname().split(".")[0]
        user = getpass.getuser()
        conf.write_text(
            _SLURM_CONF.format(folder=folder, host=HOST, node=node, ports=ports, user=user)
        )
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        env = os.environ | {"SLURM_CONF": str(conf), "PATH": f"{os.environ['PATH']}:/usr/sbin"}
        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]

        def said(*command: str) -> str:
            return subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()

        log = folder / "log"
        with (
            Daemon(munge, (folder / "munge.socket").exists, log, env=env),
            Daemon(["slurmctld", "-D"], lambda: _listens(ports[0]), log, env=env),
            Daemon(["slurmd", "-D"], lambda: said("sinfo", "-ho%t") == "idle", log, env=env),
        ):
            try:
                yield conf
            finally:
                said("scancel", f"--user={user}")
                deadline = time.monotonic() + 10
                while said("squeue", "-h") and time.monotonic() < deadline:
                    time.sleep(0.2)


if __name__ == "__main__":
    if sys.argv[1:] not in (["server"], ["slurm"]):
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        if sys.argv[1] == "server":
            print(f"export MLFLOW_TRACKING_URI={stack.enter_context(server())[0]}", flush=True)
        else:
            print(f"export SLURM_CONF={stack.enter_context(slurm())}", flush=True)
        signal.pause()
