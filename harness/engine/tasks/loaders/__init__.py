"""One loader for each format of task file. Each module defines:

- `MARK`, a pattern that only its format's files contain, and `SUFFIX`, how their names end;
- `load(sources, asked, cache)`, which gives a Task for each shape that the file lists;
- optionally `ENTRIES`, where the file lies in a task's own folder; `gather(path, asked)`, which
  reads its Sources; and `KEYS`, the settings under `task` that only this format reads.
"""

import functools
import importlib
import pkgutil
import re
from types import ModuleType


@functools.cache
def loaders() -> list[ModuleType]:
    names = [each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_")]
    return [importlib.import_module(f"{__name__}.{name}") for name in names]


def loader_of(name: str, text: str) -> ModuleType | None:
    for loader in loaders():
        if name.lower().endswith(loader.SUFFIX) and re.search(loader.MARK, text, re.MULTILINE):
            return loader
    return None
