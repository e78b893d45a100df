"""The standard ways to run a task. Each module is one incumbent, and defines `implementations`."""

import importlib
import pkgutil

from harness.engine.kernels.implementation import Implementation, Problem


def incumbent_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def implementations_of(incumbent: str, problem: Problem) -> list[Implementation]:
    """Raises NotApplicable where the incumbent does not exist for this problem."""
    module = importlib.import_module(f"{__name__}.{incumbent}")
    return list(module.implementations(problem))
