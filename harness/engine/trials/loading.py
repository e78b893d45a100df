"""Builds one implementation of a task file in the caller's process, and checks it."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from harness.core.request import Incumbents, TaskRequest, default_request
from harness.core.spec import Spec
from harness.engine.kernels.extra import extra_implementation, extra_sources
from harness.engine.kernels.implementation import Implementation
from harness.engine.kernels.incumbents import incumbent_names
from harness.engine.kernels.libraries import library_names
from harness.engine.kernels.offers import Offers
from harness.engine.tasks.describing import describe_task
from harness.engine.tasks.loading import load_task, sources_of
from harness.engine.tasks.sizing import Rules
from harness.engine.tasks.task import Task
from harness.engine.timing.devices import open_device
from harness.engine.trials.bench import Bench
from harness.engine.trials.log import TrialLog
from harness.engine.trials.settings import applied
from harness.system.errors import Failure, unknown
from harness.system.folders import cache_folder

_OWN = "own"


def kernel_for(path: Path, name: str, file: str | None, kind: str) -> Callable[..., Any]:
    """Returns the implementation as a function that records no gradients."""
    implementation = implementation_for(path, name, file, kind)
    return implementation.call if name == "eager" and not file else _in_context(implementation)


def implementation_for(path: Path, name: str, file: str | None, kind: str) -> Implementation:
    """Builds and checks an incumbent, named with or without a backend, or else the `file`."""
    known = [*incumbent_names(), *library_names()]
    if not file and name.partition(".")[0] not in known:
        raise unknown("incumbent", name, known)
    device, cache = open_device(kind), cache_folder()
    request = dataclasses.replace(
        default_request(),
        task=TaskRequest(path.stem, str(path)),
        incumbent=Incumbents(extra={_OWN: file} if file else {}),
    )
    on_cpu = device.torch_device.type == "cpu"
    with applied(request, device.torch_device):
        rules = Rules("tf32" in device.info().precisions, device=device.torch_device, timed=True)
        spec, task = describe_task(request, sources_of(request.task), cache, rules, on_cpu)
        _keep_apart(spec)
        if name == "eager" and not file:
            return Implementation(name, task.reference)
        name, log = _OWN if file else name, TrialLog(lambda _: None)
        bench = Bench(log, task, spec, device)
        implementations = _own(bench, spec, cache) if file else _incumbents(bench, name)
        if found := _checked(bench, name, implementations):
            return found
    reasons = [each.reason for each in log.trial.outcomes if each.reason]
    raise Failure(f"{path.name} has no right {file or name}: {next(iter(reasons), 'none applies')}")


def task_kept_apart(spec: Spec, cache: Path, device: torch.device) -> Task:
    """Loads a task that can still be compiled after others have been loaded."""
    task = load_task(spec, cache, device)
    _keep_apart(spec)
    return task


def _keep_apart(spec: Spec) -> None:
    """Torch.compile finds a function's module by name, and the next task would take that."""
    module = sys.modules["harness_task"]
    module.__name__ = f"harness_task_{spec.sources.sha256[:12]}_{id(module)}"
    sys.modules[module.__name__] = module


def checked_incumbent(bench: Bench, name: str) -> Implementation | None:
    """Builds one of torch's incumbents or a library's, and returns it if it is right."""
    return _checked(bench, name, _incumbents(bench, name))


def _checked(
    bench: Bench, name: str, implementations: Iterator[Implementation]
) -> Implementation | None:
    for each in implementations:
        if name in (each.name, each.name.partition(".")[0]):
            bench.check(each)
            if each.name in bench.correct:
                return each
    return None


def _incumbents(bench: Bench, name: str) -> Iterator[Implementation]:
    if name not in library_names():
        yield from bench.implementations(name.partition(".")[0])
        return
    found = None
    with bench.isolated("loading", name):
        found = Offers(bench.problem(), needs_gradient=False).of(name).build()
    if found:
        yield found


def _own(bench: Bench, spec: Spec, cache: Path) -> Iterator[Implementation]:
    found = None
    with bench.isolated("loading", _OWN):
        sources = extra_sources(_OWN, spec.request.incumbent.extra[_OWN])
        spec = dataclasses.replace(spec, extra={_OWN: sources} if sources else {})
        found = extra_implementation(_OWN, spec, bench.problem(), cache)
    if found:
        yield found


def _in_context(implementation: Implementation) -> Callable[..., Any]:
    @torch.no_grad()
    def call(*inputs: Any) -> Any:
        with implementation.context():
            return implementation.call(*inputs)

    return call
