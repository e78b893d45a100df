"""A user's kernel is named as FILE, FILE:NAME or package.module:function, whatever its role."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import operator
import sys
from pathlib import Path
from typing import Any, TypeGuard

import torch

from harness.core.spec import Sources
from harness.engine.tasks.sources import folder_with, module_sources
from harness.system.errors import BadInput


def sources_of_module(key: str, module: str) -> Sources | None:
    """Reads a module of the current folder. Returns None for an installed one, and runs nothing."""
    sources, package = module_sources(module, Path.cwd()), module.partition(".")[0]
    if not (sources or importlib.util.find_spec(package)):
        raise BadInput(
            f"{key}: {module} is not in this folder, and {sys.executable} has no {package}."
        )
    return sources


def defined_in_module(module: str, name: str, sources: Sources | None, cache: Path) -> Any:
    if sources and sources.texts:
        sys.path.insert(0, str(folder_with(sources, cache)))
    return operator.attrgetter(name)(importlib.import_module(module))


def is_autograd(defined: object) -> TypeGuard[type[torch.autograd.Function]]:
    return inspect.isclass(defined) and issubclass(defined, torch.autograd.Function)


def installed_version(reference: str) -> str | None:
    """Returns the versions of the distributions that provide package.module:function."""
    package = reference.replace(":", ".").partition(".")[0]
    names = sorted(set(importlib.metadata.packages_distributions().get(package, ())))
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names) or None
