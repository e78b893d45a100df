"""What the test cluster cannot show, against stand-ins for Slurm's commands."""

import os
from pathlib import Path

import pytest

from harness.pipeline.executors.slurm import _HOPELESS, _Queue
from harness.system.observer import Observer


@pytest.mark.parametrize(
    ("reason", "is_final"),
    [
        *(
            (each, True)
            for each in ("QOSMaxGRESPerJob", "AssocMaxCpuPerJobLimit", "AccountNotAllowed")
        ),
        *((each, False) for each in ("PartitionNodeLimit", "QOSMaxJobsPerUserLimit", "Priority")),
    ],
)
def test_only_a_permanent_reason_ends_the_wait(reason, is_final):
    assert bool(_HOPELESS.search(reason)) == is_final


@pytest.mark.parametrize("status", [0, 1])
def test_a_slow_cancel_is_waited_for_on_the_right_cluster_and_a_failed_one_is_said(
    monkeypatch, capsys, status
):
    Path("scancel").write_text(
        f'#!/bin/sh\nsleep {1.2 - status}; echo "$@" > cancelled; exit {status}'
    )
    Path("squeue").write_text(
        '#!/bin/sh\necho "CLUSTER: far"; case "$*" in *=far*) echo "7|None";; esac'
    )
    for name in ("scancel", "squeue"):
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    queue = _Queue("sweep", {"clusters": "far"}, Observer())
    assert queue.reasons() == {"7": "None"}
    queue.cancel()
    assert Path("cancelled").read_text().split() == ["--name=sweep", "--clusters=far"]
    assert ("could not be cancelled" in capsys.readouterr().err) == bool(status)
