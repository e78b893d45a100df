"""Measures the figures in docs/benchmarks.md, and prints them as Markdown.

    python scripts/benchmarks NAME [ARGS]
    python scripts/benchmarks NAME --help

The harness of this checkout is measured, whether or not it is installed. Runs are logged like any
others. Set HARNESS_HOME to keep them apart from yours.
"""

import ast
import importlib
import inspect
import sys
from pathlib import Path

_FOLDER = Path(__file__).resolve().parent


def driver_docstrings() -> dict[str, str]:
    """Reads each driver's docstring. None is imported, since some need a GPU's packages."""
    paths = sorted(_FOLDER.glob("drivers/[!_]*.py"))
    return {path.stem: ast.get_docstring(ast.parse(path.read_bytes())) or "" for path in paths}


def main(name: str = "--help", *words: str) -> None:
    docstrings = driver_docstrings()
    if name in ("-h", "--help"):
        print(__doc__)
        for each, text in docstrings.items():
            print(f"  {each:<12} {text.splitlines()[0]}")
    elif name not in docstrings:
        sys.exit(f"unknown benchmark {name}. Choose from: {', '.join(docstrings)}")
    elif {"-h", "--help"} & set(words):
        print(docstrings[name])
    else:
        driver = importlib.import_module(f"benchmarks.drivers.{name}")
        try:
            inspect.signature(driver.main).bind(*words)
        except TypeError:
            sys.exit(docstrings[name])
        driver.main(*words)


if __name__ == "__main__":
    sys.path[:1] = [str(_FOLDER.parent), str(_FOLDER.parents[1])]
    main(*sys.argv[1:])
