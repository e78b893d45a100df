"""The standard ways to run a task. Each module is one incumbent, and defines `implementations`."""

import importlib
import pkgutil
from collections.abc import Iterator

from harness.engine.kernels.implementation import Implementation, Problem


def incumbent_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def implementations_of(incumbent: str, problem: Problem) -> Iterator[Implementation]:
    """Each is checked before the next is asked for. Raises NotApplicable where there is none."""
    module = importlib.import_module(f"{__name__}.{incumbent}")
    yield from module.implementations(problem)
