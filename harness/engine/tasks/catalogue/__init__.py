"""The built-in tasks. Each module is a task file, as a user would write it.

Listing and reading them needs no torch, so the main process can do that too.
"""

from pathlib import Path

from harness.core.spec import Sources
from harness.system.errors import unknown
from harness.system.files import read_text

CATALOGUE = Path(__file__).parent


def catalogue_names() -> list[str]:
    return sorted(path.stem for path in CATALOGUE.glob("[!_]*.py"))


def builtin_sources(name: str) -> Sources:
    if name not in catalogue_names():
        raise unknown("task", name, catalogue_names())
    return Sources(f"{name}.py", {f"{name}.py": read_text(CATALOGUE / f"{name}.py")})
