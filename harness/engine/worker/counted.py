"""A process that Nsight Compute starts. It makes one call of one implementation, and ends."""

import os
import sys
from pathlib import Path

from harness.core.codec import from_line
from harness.core.jobs import CountCall, Surroundings
from harness.engine.worker.warming import keep_bytecode_in


def serve(bytecode_folder: str) -> None:
    """Imports torch, and only then reads its job, so that it can be started early."""
    keep_bytecode_in(bytecode_folder)
    from harness.engine.trials.counting import call_for_counters

    if not (line := sys.stdin.buffer.readline()):
        os._exit(0)
    surroundings, job = (
        from_line(Surroundings, line),
        from_line(CountCall, sys.stdin.buffer.readline()),
    )
    os.chdir(surroundings.cwd)
    os.environ.update(surroundings.variables)
    sys.dont_write_bytecode = not sys.pycache_prefix
    call_for_counters(job.spec, job.name, Path(surroundings.cache))
    os._exit(0)
