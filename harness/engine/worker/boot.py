"""Starts a warm parent or a counted call, as a script for any interpreter that has torch.

It imports the package by path. With the main process's site-packages on its path, the worker would
get the main process's torch, and a version would be compared with itself.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("A worker needs Python 3.10 or newer.")
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("harness", here.parents[1] / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["harness"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["harness"])
    if sys.argv[1] == "counted":
        importlib.import_module("harness.engine.worker.counted").serve(sys.argv[2])
    importlib.import_module("harness.engine.worker.parent").serve(int(sys.argv[1]), sys.argv[2])
