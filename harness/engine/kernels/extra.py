"""A user's own incumbent: a function in a file, or in a module."""

from pathlib import Path

from torch.nn import Module

from harness.core.request import Candidate
from harness.core.spec import Sources, Spec
from harness.engine.kernels.candidates import kernel_sources
from harness.engine.kernels.candidates._building import (
    kernel_in,
    prepare_imports,
    with_passes,
)
from harness.engine.kernels.implementation import Implementation, Problem


def extra_sources(name: str, reference: str) -> Sources | None:
    """Reads its code, and runs none. Returns None for an installed package."""
    return kernel_sources(f"incumbent.extra.{name}", reference)


def extra_implementation(name: str, spec: Spec, problem: Problem, cache: Path) -> Implementation:
    original = next((each for each in problem.inputs[:1] if isinstance(each, Module)), None)
    asked, task = Candidate(path=spec.request.incumbent.extra[name]), problem.task
    prepare_imports(task, spec, problem.device)
    kernel = kernel_in(spec.extra.get(name), asked, spec, task, original, problem.device, cache)
    if kernel.out_param:
        raise TypeError("it writes into its arguments. Name a function that returns the outputs")
    count = task.training.count if task.training else len(problem.inputs)
    kernel = with_passes(kernel, spec, task, original, count, is_usually_forward=True)
    is_backward = spec.request.task.backward and not kernel.is_forward
    if (
        kernel.with_task_weights
        and not is_backward
        and not problem.accepts(kernel(*problem.inputs))
    ):
        kernel = kernel.with_task_weights()
    call = kernel if original is not None else kernel.function
    return Implementation(name, call, is_opaque=True, gives_gradients=is_backward)
