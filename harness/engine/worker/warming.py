"""What a warm parent does ahead of its workers. None of it may touch the GPU or compile."""

import contextlib
import importlib
import importlib.util
import os
import shutil
import sys
from pathlib import Path

from harness.core.device import CORE_VARIABLE

_AGAIN = "--again"
_FOR_EVERY_JOB = (
    "torch",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "harness.engine.worker.jobs.describe",
    "harness.engine.trials.incumbents",
    "harness.engine.trials.candidate",
    "harness.engine.tasks.loaders.native",
    "harness.engine.tasks.loaders.grader",
    "harness.engine.tasks.loaders.kernelbench",
    "harness.engine.tasks.loaders.definition",
    "harness.engine.timing.devices.cuda",
    "harness.engine.timing.timers.trace",
    "harness.engine.kernels.incumbents.library",
)
# Torch imports these during its first compile, cached or not.
_FOR_COMPILES = (
    "sympy.tensor.tensor",
    "torch._dynamo.backends.inductor",
    "torch._dynamo.repro.after_dynamo",
    "torch._inductor.runtime.triton_heuristics",
    "torch._inductor.codegen.triton",
    "torch.distributed.tensor.experimental",
    "torch.export._trace",
)
# These hash torch's and Triton's own files, once in a process.
_KEYS = (("torch._inductor.codecache", "torch_key"), ("triton.runtime.cache", "triton_key"))


def keep_bytecode_in(folder: str) -> None:
    """Many images hold torch without bytecode, and compiling it triples the time to import it."""
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and not Path(torch.cached).exists():
        sys.pycache_prefix, sys.dont_write_bytecode = folder, False


def pin_to_core() -> None:
    """Where a core stands in for a device. Torch sizes its thread pool as it is imported."""
    if core := os.environ.get(CORE_VARIABLE):
        os.sched_setaffinity(0, {int(core)})


def warm_up(bytecode_folder: str) -> None:
    """Starts again, once, if the cached bytecode is damaged."""
    if _import(_FOR_EVERY_JOB) and sys.pycache_prefix == bytecode_folder and _AGAIN not in sys.argv:
        shutil.rmtree(bytecode_folder, ignore_errors=True)
        os.execv(sys.executable, [*sys.orig_argv, _AGAIN])


def warm_up_compiler() -> None:
    _import(_FOR_COMPILES)
    for module, function in _KEYS:
        with contextlib.suppress(Exception):
            getattr(importlib.import_module(module), function)()


def _import(modules: tuple[str, ...]) -> bool:
    """Whether damaged bytecode got in the way."""
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            # They differ between versions, and a worker reports a missing one if it needs it.
            if "marshal" in str(error) or "EOF read" in str(error):
                return True
    return False
