"""A user's own incumbent: a function in a file, or in a module."""

import importlib
import importlib.metadata
import importlib.util
import operator
import sys
from pathlib import Path
from typing import Any

from torch.nn import Module

from harness.core.request import Candidate, split_module
from harness.core.spec import Sources, Spec
from harness.engine.kernels.candidates import file_sources
from harness.engine.kernels.candidates._building import (
    LoadedKernel,
    kernel_in,
    kernel_of,
    prepare_imports,
)
from harness.engine.kernels.implementation import Implementation, Problem
from harness.engine.tasks.sources import folder_with, module_sources
from harness.system.errors import BadInput


def extra_sources(name: str, reference: str) -> Sources | None:
    """None for an installed package. It runs nothing."""
    key, parts = f"incumbent.extra.{name}", split_module(reference)
    if not parts:
        return file_sources(key, reference)
    sources, package = module_sources(parts[0], Path.cwd()), parts[0].partition(".")[0]
    if not (sources or importlib.util.find_spec(package)):
        raise BadInput(
            f"{key}: {parts[0]} is not in this folder, and {sys.executable} has no {package}."
        )
    return sources


def extra_implementation(name: str, spec: Spec, problem: Problem, cache: Path) -> Implementation:
    original = next((each for each in problem.inputs[:1] if isinstance(each, Module)), None)
    kernel = _load(name, spec, problem, original, cache)
    if kernel.out_param:
        raise TypeError("it writes into its arguments. Name a function that returns the outputs")
    if kernel.model is not None and spec.request.task.backward:
        raise TypeError("a model has weights of its own, so the task's get no gradient from it")

    def call(*inputs: Any) -> Any:
        return kernel.function(*kernel.arguments(inputs))

    if kernel.with_task_weights and not problem.accepts(call(*problem.inputs)):
        kernel = kernel.with_task_weights()
    return Implementation(name, call if original is not None else kernel.function, is_opaque=True)


def _load(
    name: str, spec: Spec, problem: Problem, original: Module | None, cache: Path
) -> LoadedKernel:
    reference, sources = spec.request.incumbent.extra[name], spec.extra.get(name)
    task, device = problem.task, problem.device
    prepare_imports(task, spec, device)
    if parts := split_module(reference):
        if sources:
            sys.path.insert(0, str(folder_with(sources, cache)))
        found = operator.attrgetter(parts[1])(importlib.import_module(parts[0]))
        return kernel_of(found, Candidate(), spec, task, original, device)
    assert sources
    return kernel_in(sources, Candidate(path=reference), spec, task, original, device, cache)


def installed_version(reference: str) -> str | None:
    """Of the distributions that provide the package in package.module:function."""
    package = reference.replace(":", ".").partition(".")[0]
    names = sorted(set(importlib.metadata.packages_distributions().get(package, ())))
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names) or None
