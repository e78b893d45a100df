"""What a warm parent does ahead of its workers. None of it may touch the GPU or compile."""

import contextlib
import gc
import importlib
import importlib.util
import os
import pkgutil
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from harness.core.device import CORE_VARIABLE

_AGAIN = "--again"
# The jobs, and the modules that they look up by name.
_OWN = (
    "harness.engine.worker.jobs",
    "harness.engine.tasks.loaders.native",
    "harness.engine.tasks.loaders.grader",
    "harness.engine.tasks.loaders.kernelbench",
    "harness.engine.tasks.loaders.definition",
    "harness.engine.timing.devices.cuda",
    "harness.engine.timing.timers.trace",
    "harness.engine.kernels.incumbents.library",
)


def keep_bytecode_in(folder: str) -> None:
    """Caches bytecode in this folder, if torch was installed without any.

    Many images hold torch so, and compiling it triples the time to import it.
    """
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and not Path(torch.cached).exists():
        sys.pycache_prefix, sys.dont_write_bytecode = folder, False


def pin_to_core() -> None:
    """Pins this process to its core, where a core stands in for a device.

    Call it before importing torch, which sizes its thread pool then.
    """
    if core := os.environ.get(CORE_VARIABLE):
        os.sched_setaffinity(0, {int(core)})


def warm_up(bytecode_folder: str) -> None:
    """Imports what jobs need. If the cached bytecode is damaged, restarts the process once."""
    try:
        with _uncollected():
            from harness.engine import internals

            _import((*internals.IMPORTED_BY_JOBS, *_OWN))
    except Exception as error:  # a worker will report any other
        if _is_damage(error) and sys.pycache_prefix == bytecode_folder and _AGAIN not in sys.argv:
            shutil.rmtree(bytecode_folder, ignore_errors=True)
            os.execv(sys.executable, [*sys.orig_argv, _AGAIN])


def warm_up_compiler() -> None:
    from harness.engine import internals

    with contextlib.suppress(Exception), _uncollected():
        _import(internals.IMPORTED_BY_COMPILES)
    for name in internals.CACHE_KEYS:
        with contextlib.suppress(Exception):
            pkgutil.resolve_name(name)()


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Keeps the garbage collector off all that the block creates, for good.

    Modules live for ever. A collection over them in a worker would also copy their pages.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _import(modules: tuple[str, ...]) -> None:
    """Imports those modules that it can, and raises only for damaged bytecode.

    The modules differ between versions of torch.
    """
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            if _is_damage(error):
                raise


def _is_damage(error: Exception) -> bool:
    return "marshal" in str(error) or "EOF read" in str(error)
