"""A Python file: a function, a `ModelNew`, or a TIRx function."""

import dataclasses
import operator
import re
from pathlib import Path
from typing import Any

from harness.core.spec import Sources
from harness.engine.kernels.candidates import extension
from harness.engine.tasks.sources import import_entry, user_sources

SUFFIXES = (".py",)
_USUAL_NAMES = ("run", "ModelNew", "custom_kernel")
_C_FILE = re.compile(r"""["']/?([\w./-]+\.(?:cu|cuh|cpp|cc|h|hpp))["']""")


def gather(path: Path) -> Sources:
    """Reads the file, its local imports, and the C++ and CUDA files beside it that it names."""
    sources = user_sources(path)
    named = [
        path.parent / name for text in sources.texts.values() for name in _C_FILE.findall(text)
    ]
    return dataclasses.replace(sources, texts=sources.texts | extension.texts(named, path.parent))


def load(sources: Sources, name: str | None, cache: Path, given: dict[str, Any]) -> Any:
    module = import_entry(sources, cache, name="harness_candidate", given=given)
    names = vars(module)
    for each in [name] if name else _USUAL_NAMES:
        if each.partition(".")[0] in names:
            return operator.attrgetter(each)(module)
    own = [
        key for key, value in names.items() if getattr(value, "__module__", "") == module.__name__
    ]
    has = f" It has: {', '.join(own)}." if own else ""
    wanted = name or " or ".join(_USUAL_NAMES)
    raise LookupError(f"{sources.entry} has no {wanted}. Name the kernel as FILE:NAME.{has}")
