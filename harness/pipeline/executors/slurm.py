"""Measures each point in a Slurm job of its own.

Jobs write only to the journal, and that is where results are gathered. The queue says only which
jobs are gone: Slurm can call a cancelled job completed, and submitit can wait for one for ever.
"""

import contextlib
import io
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.core.point import Point
from harness.pipeline.entries import failed_entry, now_ms
from harness.pipeline.executors.jobs import measure_apart, self_contained
from harness.pipeline.executors.local import Done, Executor, attempt
from harness.pipeline.run import Pipeline
from harness.system.errors import BadInput, Failure
from harness.system.observer import Observer
from harness.tracking.sweeps import SweepLog

_DEFAULTS = {"timeout_min": 60, "cpus_per_task": 4}
_MOST_IN_AN_ARRAY = 1000  # Slurm's usual limit
_POLL_S = 1.0, 15.0  # at first, and at most
# A shared disk can take this long to show what a node has written.
_DISK_LAG_S = 10.0
_MOST_SILENCE_S = 600.0
# Reasons for pending that no wait will end.
_HOPELESS = re.compile(
    r"Max\w*Per(Job|Node)|MaxWall|MaxMemPerLimit|QOSMin|NotAllowed|Invalid(Account|QOS)"
    r"|Partition(TimeLimit|Config)|BadConstraints|DependencyNeverSatisfied|requeued held"
)
_PATIENCE_S = 60  # with one of Slurm's commands
# SBATCH_NAME overrules a script's own option. These are the names that are not the option's.
_AS_VARIABLE = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}
_OWN_OPTIONS = ("job_name", "output", "error", "open_mode", "array", "requeue", "wait")


def on_slurm(pipeline: Pipeline, settings: dict[str, Any]) -> Executor:
    try:
        import submitit
    except ModuleNotFoundError as error:
        raise BadInput("hydra/launcher=slurm needs submitit. Install the slurm extra.") from error
    if not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
        raise BadInput(
            "hydra/launcher=slurm needs Slurm's commands, and sbatch is not on the path."
        )
    home = pipeline.records.home

    def executor(sweep_log: SweepLog, points: dict[int, Point]) -> Done:
        name, jobs = f"harness-{sweep_log.parent.run_id}", dict[int, Any]()
        tried = {index: len(sweep_log.attempts(index)) for index in points}
        parameters = _parameters(settings, points)
        queue = _Queue(name, parameters["additional_parameters"], pipeline.observer)
        queue.cancel()  # those of an earlier command that was killed
        try:
            folder = home / "slurm" / sweep_log.parent.run_id
            submitter = submitit.SlurmExecutor(folder)
            submitter.update_parameters(job_name=name, **parameters)
            sent = [(i, self_contained(p, pipeline)) for i, p in points.items() if p.request]
            for start in range(0, len(sent), _MOST_IN_AN_ARRAY):
                some = sent[start : start + _MOST_IN_AN_ARRAY]
                with _submitting(parameters), submitter.batch():
                    for index, point in some:
                        jobs[index] = submitter.submit(
                            measure_in_job, home, sweep_log, index, point
                        )
            for index in (each for each in points if each not in jobs):
                sweep_log.add(
                    index, attempt(pipeline.measure, points[index], sweep_log)
                )  # a refusal
                yield index
            pipeline.observer.step("waiting for Slurm")
            yield from _gather(sweep_log, queue, jobs, points, tried)
        finally:
            queue.cancel()

    return executor


def measure_in_job(home: Path, sweep_log: SweepLog, index: int, point: Point) -> None:
    # Submitit ignores the first, and would have the job queued again on the second.
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    measure_apart(home, sweep_log, index, point)


def _parameters(settings: dict[str, Any], points: dict[int, Point]) -> dict[str, Any]:
    on_cpu = all(p.request.hardware.name == "cpu" for p in points.values() if p.request)
    given: dict[str, Any] = (_DEFAULTS | {"cpus_per_task": 1} if on_cpu else _DEFAULTS) | settings
    gpus = given.pop("gpus_per_node", int(not on_cpu and "gres" not in given))
    options = {key: given.pop(key) for key in list(given) if "." in key}
    given |= {
        "time": given.pop("timeout_min"),
        "gpus_per_node": gpus or None,
        "mem": f"{given.pop('mem_gb')}G" if "mem_gb" in given else None,
        "setup": [given["setup"]] if "setup" in given else None,
        "use_srun": False,  # a job is one process
        "stderr_to_stdout": True,
        "additional_parameters": {"no_requeue": True}
        | {key.partition(".")[2]: {"true": True}.get(text, text) for key, text in options.items()},
    }
    return {key: value for key, value in given.items() if value is not None}


@contextlib.contextmanager
def _submitting(parameters: dict[str, Any]) -> Iterator[None]:
    """Hides the store's and sbatch's variables during a submission, and explains a refusal.

    Slurm keeps a job's environment on its own disks, and the job needs no store.
    """
    options = [*_OWN_OPTIONS, *parameters["additional_parameters"], *parameters]
    names = {f"SBATCH_{_AS_VARIABLE.get(key, key)}".upper().replace("-", "_") for key in options}
    names |= {key for key in os.environ if key.startswith("MLFLOW_TRACKING_")}
    hidden = {key: os.environ.pop(key) for key in names & set(os.environ)}
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # submitit repeats its error there
            yield
    except RuntimeError as error:
        said = [line for line in str(error).splitlines() if line.strip()]
        hint = ""
        if "gres" in str(error).lower():
            hint = " For a node without GPUs, add hydra.launcher.gpus_per_node=0."
        raise BadInput(f"Slurm refused the jobs: {' '.join(said[-2:])}.{hint}") from error
    finally:
        os.environ.update(hidden)


def _gather(
    sweep_log: SweepLog,
    queue: "_Queue",
    jobs: dict[int, Any],
    points: dict[int, Point],
    tried: dict[int, int],
) -> Done:
    gone_since: dict[int, float] = {}
    started = heard = time.monotonic()
    while jobs:
        time.sleep(min(_POLL_S[1], max(_POLL_S[0], (time.monotonic() - started) / 20)))
        queued, now = queue.reasons(), time.monotonic()
        heard = heard if queued is None else now
        if now - heard > _MOST_SILENCE_S:
            raise Failure(
                f"Slurm has stopped answering. Later: harness resume={sweep_log.parent.run_id}"
            )
        for index, job in list(jobs.items()):
            if not (len(sweep_log.attempts(index)) > tried[index] or sweep_log.is_finished(index)):
                reason = "" if queued is None else queued.get(job.job_id)
                if reason is None and now - gone_since.setdefault(index, now) > _DISK_LAG_S:
                    log = str(job.paths.stdout)
                    said = "was cancelled, was pre-empted or died"
                    said += f". Its log is {log}" if Path(log).exists() else " before it began"
                elif reason and _HOPELESS.search(reason):
                    said = f"can never start: {reason}"
                else:
                    continue
                error = f"Slurm job {job.job_id} {said}"
                sweep_log.add(index, failed_entry(points[index], error, now_ms()))
            del jobs[index]
            yield index


class _Queue:
    """One sweep's jobs."""

    def __init__(self, name: str, options: dict[str, Any], observer: Observer) -> None:
        self._observer, self._said = observer, {"None"}
        named = options.get("clusters") or options.get("cluster")
        clusters = named or os.environ.get("SBATCH_CLUSTERS")
        self._which = [f"--name={name}", *([f"--clusters={clusters}"] if clusters else [])]

    def reasons(self) -> dict[str, str] | None:
        """Returns why each job is pending, by its id, or None if Slurm does not answer."""
        try:
            listed = self._run("squeue", "--noheader", "--array", "--all", "--format=%i|%r")
        except subprocess.SubprocessError:
            return None
        reasons = dict(line.split("|", 1) for line in listed.splitlines() if "|" in line)
        for reason in sorted(set(reasons.values()) - self._said):
            self._said.add(reason)
            self._observer.step(f"waiting for Slurm: {reason}")
        return reasons

    def cancel(self) -> None:
        try:
            self._run("scancel")
        except (subprocess.SubprocessError, KeyboardInterrupt) as error:
            command = " ".join(["scancel", *self._which])
            self._observer.warn(f"this sweep's jobs could not be cancelled. Run: {command}")
            if isinstance(error, KeyboardInterrupt):
                raise

    def _run(self, program: str, *options: str) -> str:
        # A user's own defaults for the program could hide the jobs.
        variables = {k: v for k, v in os.environ.items() if not k.startswith(f"{program.upper()}_")}
        command = [program, *options, *self._which]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=_PATIENCE_S, check=True, env=variables
        ).stdout
