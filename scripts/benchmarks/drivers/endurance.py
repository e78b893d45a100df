"""Puts the harness through crowds, kills and outages, and counts the runs that survive.

    python scripts/benchmarks endurance [SECTION ...]

Each section works in a new folder. `neighbours` needs a GPU, and `crowd` and `outage` need what
services.py does.
"""

import contextlib
import functools
import os
import random
import signal
import sqlite3
import subprocess
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import services
from benchmarks import launching
from benchmarks.launching import Line, lines_in, timed_python
from benchmarks.printing import headed
from harness.tracking.connection import connect
from harness.tracking.journal import Journal

QUICK = "hardware=cpu", "incumbent=eager", "timer.max_s=0.001", "task=softmax", "task.shape.cols=64"
TWO_HUNDRED = "-m", *QUICK, "task.shape.rows=range(1,201)"
FAULTING = """
import torch
SHAPE = {"index": 0}
def make_inputs(index, *, dtype, device): return torch.randn(2**27, dtype=dtype), index
def reference(x, index):
    if index:
        x[torch.full([1], index, device=x.device)]
    return x + x
def work(index, *, dtype): return {"bytes": 2**29}
"""


start = functools.partial(launching.start, stderr=subprocess.DEVNULL)


def runs_of(process: subprocess.Popen) -> list[Line]:
    return lines_in(process.communicate()[0])


def seconds(*words: str) -> float:
    return launching.timed(*words, stderr=subprocess.DEVNULL)[1]


def journalled() -> list[str]:
    return Journal(Path(".harness")).ids()


def wait_for(count: int, process: subprocess.Popen) -> None:
    while len(journalled()) < count and process.poll() is None:
        time.sleep(0.02)


def census() -> str:
    """Says what the store holds, according to MLflow itself."""
    client = connect(Path(".harness").absolute())
    runs = client.search_runs([client.get_experiment_by_name("headroom").experiment_id])
    points = [run for run in runs if run.data.tags.get("kind") != "sweep"]
    different = len({tuple(sorted(run.data.params.items())) for run in points})
    parents = [run.info.status for run in runs if run.data.tags.get("kind") == "sweep"]
    return f"{dict(Counter(run.info.status for run in points))}, {different} different. {parents}"


@contextlib.contextmanager
def on_a_server() -> Iterator[services.Daemon]:
    with (
        services.server() as (address, process, _),
        mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=address),
    ):
        yield process


def crowd() -> None:
    for name, store in (("SQLite", contextlib.nullcontext), ("Server", on_a_server)):
        with store():
            started = time.monotonic()
            launchers = [start(*QUICK, f"task.shape.rows={n}", "--json") for n in range(1, 17)]
            printed = sum(len(runs_of(each)) for each in launchers)
            print(f"{name}: {printed} printed, {census()} {time.monotonic() - started:.0f} s")


def kills() -> None:
    """Kills a sweep 20 times: half at any moment, and half while points are finishing."""
    chance, words, landed = random.Random(7), TWO_HUNDRED, 0
    for kill in range(20):
        launcher = start(*words)
        if kill % 2:
            time.sleep(chance.uniform(0, 8))
        else:
            wait_for(len(journalled()) + chance.randint(1, 14), launcher)
            time.sleep(chance.uniform(0, 0.5))
        launcher.kill()
        launcher.communicate()
        landed += launcher.returncode == -signal.SIGKILL
        [plan] = Path(".harness/journal").glob("[!.]*/artifacts/plan.json")
        words = (f"resume={plan.parents[1].name}",)
    before = len(journalled()) - 1
    printed = len(runs_of(start(*words, "--json")))
    print(f"{landed} kills, after {before} points in all. {printed} printed, {census()}")


def outage() -> None:
    with on_a_server() as server:
        launcher = start(*TWO_HUNDRED, "--json")
        wait_for(50, launcher)
        server.stop(signal.SIGKILL)
        wait_for(100, launcher)
        server.start()
        print(f"{len(runs_of(launcher))} printed, {census()}")
        usual_s = seconds(*QUICK)
        server.send(signal.SIGSTOP)
        frozen_s = seconds(*QUICK)
        server.stop(signal.SIGKILL)
        print(f"One run: {usual_s:.1f} s, {frozen_s:.1f} s frozen, {seconds(*QUICK):.1f} s down")


def stops() -> None:
    for how in (signal.SIGINT, signal.SIGTERM):
        launcher = start(*TWO_HUNDRED)
        wait_for(len(journalled()) + 10, launcher)
        launcher.send_signal(how)
        started = time.monotonic()
        launcher.communicate()
        print(f"{how.name}: {time.monotonic() - started:.2f} s")
    with Path("huge.py").open("wb") as file:
        file.truncate(2**30)
    for words in (["-m", "seed=range(0,1000000000)"], ["task.path=huge.py"], ["import", "huge.py"]):
        started, process = time.monotonic(), start(*words)
        process.communicate()
        print(f"{words}: exit {process.returncode} after {time.monotonic() - started:.2f} s")


def large_store() -> None:
    """Times commands on two real sweeps of 20 points, among 10,000 copies of one point."""
    words = "-m", *QUICK, "task.shape.rows=range(1,21)", "--json"
    first, second = (runs_of(start(*words))[0] for _ in range(2))
    with contextlib.closing(sqlite3.connect(".harness/mlflow.db")) as database, database:
        for table in ("runs", "params", "metrics", "latest_metrics", "tags"):
            cursor = database.execute(
                f"SELECT * FROM {table} WHERE run_uuid = ?", [first["run_id"]]
            )
            columns, rows = [each[0] for each in cursor.description], cursor.fetchall()
            for copy in range(10_000):
                known = first["run_id"], first["tags"]["journal_id"], first["tags"]["sweep"]
                new = {old: uuid.uuid5(uuid.NAMESPACE_OID, f"{old}{copy}").hex for old in known}
                insert = f"INSERT INTO {table} VALUES ({','.join('?' * len(columns))})"
                database.executemany(
                    insert, [[new.get(cell, cell) for cell in row] for row in rows]
                )
    finds = "import sys, harness.tracking.finding as f; f.find_run(sys.argv[1], print)"
    commands = {
        "runs": ["runs"],
        "runs --json, all of them": ["runs", "--json"],
        "show": ["show", second["run_id"][:8]],
        "compare two sweeps": ["compare", first["tags"]["sweep"], second["tags"]["sweep"]],
    }
    for name, command in commands.items():
        print(f"{name}: {seconds(*command):.1f} s")
    _, finding_s = timed_python("-c", finds, second["run_id"][:8])
    print(f"finding a run to replay: {finding_s:.1f} s")


def growth() -> None:
    """Measures a sweep's memory, and its pace from the tenth point, which leaves out start-up."""
    for points in (100, 1000):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            launcher = start(
                "-m",
                "hardware=b200",
                f"task.shape.rows=range(1,{points + 1})",
                stdout=subprocess.DEVNULL,
            )
            wait_for(11, launcher)
            started, peak_kb = time.monotonic(), 0
            while launcher.poll() is None:
                status = Path(f"/proc/{launcher.pid}/status").read_text()
                peak_kb = int((status.partition("VmHWM:")[2].split() or [peak_kb])[0])
                time.sleep(0.05)
            pace_ms = 1e3 * (time.monotonic() - started) / (points - 10)
            print(f"{points} points: {pace_ms:.0f} ms a point, {peak_kb / 1e3:.0f} MB")


def neighbours() -> None:
    Path("faulting.py").write_text(FAULTING)
    task = "task=file", "task.path=faulting.py", "incumbent=eager", "--json"
    lone, faulted, after = runs_of(start("-m", *task, f"task.shape.index=0,{10**12},0"))
    print(f"{lone['params']['device']}. Alone: {lone['metrics']['time_us']:.2f} µs")
    print(
        f"The fault: {faulted['tags']['error'][:120]!r}. Next: {after['metrics']['time_us']:.2f} µs"
    )
    for launcher in [start("-m", *task, "seed=1,2,3", "devices=all") for _ in range(2)]:
        runs = runs_of(launcher)
        changes = [
            100 * (run["metrics"]["time_us"] / lone["metrics"]["time_us"] - 1) for run in runs
        ]
        print(
            "Together:",
            *(f"{each:+.2f}%" for each in changes),
            [r["tags"].get("caveats") for r in runs],
        )


SECTIONS = crowd, kills, outage, stops, large_store, growth, neighbours


def main(*names: str) -> None:
    for variable in ("HARNESS_HOME", "MLFLOW_TRACKING_URI"):
        os.environ.pop(variable, None)
    for section in headed(SECTIONS, names):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            section()
