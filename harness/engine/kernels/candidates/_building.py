"""Builds a Spec's candidate, ready to be called."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from harness.core.request import Candidate, split_module
from harness.core.spec import Sources, Spec
from harness.engine.kernels.candidates import _tvm, extension, format_of
from harness.engine.kernels.candidates._forms import defined_in_module, is_autograd
from harness.engine.kernels.candidates._models import built_like, copy_weights, names_for_a_model
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs

_ARCHITECTURES = "TORCH_CUDA_ARCH_LIST"  # for which torch builds an extension


@dataclass(frozen=True)
class LoadedKernel:
    function: Callable[..., Any]
    out_param: bool = False
    model: Module | None = None  # its own, which holds its weights
    # Builds the model again, and gives it the weights of the task's.
    with_task_weights: "Callable[[], LoadedKernel] | None" = None
    # It takes no gradients, and autograd runs its backward pass.
    is_forward: bool = False
    takes_the_model: bool = False

    def __call__(self, *inputs: Any) -> Any:
        return self.function(*self.arguments(inputs))

    def arguments(self, inputs: Inputs) -> Inputs:
        """Returns the arguments for this kernel, from the task's inputs.

        A task's model is not passed on. A function gets its parameters after the inputs.
        """
        if self.takes_the_model or not (inputs and isinstance(inputs[0], Module)):
            return inputs
        return inputs[1:] if self.model is not None else (*inputs[1:], *inputs[0].parameters())


def build(
    spec: Spec, task: Task, original: Module | None, device: torch.device, cache: Path
) -> LoadedKernel:
    """Loads and builds the Spec's candidate. `original` is the task's model, if it has one."""
    assert spec.candidate
    prepare_imports(task, spec, device)
    kernel = kernel_in(spec.candidate, spec.request.candidate, spec, task, original, device, cache)
    count = task.passes.count if task.passes else 0
    return with_passes(kernel, spec, task, original, count, is_usually_forward=not task.backward)


def with_passes(
    kernel: LoadedKernel,
    spec: Spec,
    task: Task,
    original: Module | None,
    inputs: int,
    is_usually_forward: bool,
) -> LoadedKernel:
    """Fits a kernel to a task that has gradients, whose forward pass has this many inputs.

    A kernel that takes only those is a forward pass. Any other gets the outputs' gradients too.
    `is_usually_forward` decides for one whose signature does not tell, such as `run(*tensors)`.
    """
    if not (spec.request.task.backward or task.training) or kernel.out_param:
        return kernel
    defined = getattr(kernel.function, "func", kernel.function)
    arguments = inputs - (original is not None)
    if kernel.model is not None:
        defined = kernel.model.forward
    elif original is not None:
        arguments += len(list(original.parameters()))
    required = set(_required(defined)) - set(getattr(kernel.function, "keywords", ()))
    is_told = required and (len(required) > arguments or not _takes_any_number(defined))
    is_forward = len(required) <= arguments if is_told else is_usually_forward
    if not (is_forward or is_autograd(getattr(defined, "__self__", None))):
        return kernel
    if kernel.model is not None:
        raise TypeError("a model has weights of its own, so the task's get no gradient from it")
    if task.training:
        return LoadedKernel(task.training.both_passes(kernel), takes_the_model=True)
    return dataclasses.replace(kernel, is_forward=True)


def _takes_any_number(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.kind is inspect.Parameter.VAR_POSITIONAL for each in parameters)


def prepare_imports(task: Task, spec: Spec, device: torch.device) -> None:
    """Sets the import path and the GPU architecture for the rest of the kernel's own process."""
    if task.kernels_import_from:
        sys.path.append(task.kernels_import_from)
    if device.type == "cuda" and torch.version.cuda and _ARCHITECTURES not in spec.request.env.vars:
        os.environ[_ARCHITECTURES] = extension.architecture()
    if _ARCHITECTURES in os.environ:
        os.environ.setdefault(
            "TVM_FFI_CUDA_ARCH_LIST", os.environ[_ARCHITECTURES].replace(";", " ")
        )


def kernel_in(
    sources: Sources | None,
    asked: Candidate,
    spec: Spec,
    task: Task,
    original: Module | None,
    device: torch.device,
    cache: Path,
) -> LoadedKernel:
    if parts := split_module(asked.path or ""):
        defined = defined_in_module(*parts, sources, cache)
        return kernel_of(defined, asked, spec, task, original, device)
    assert sources
    kind = format_of(sources.entry)
    defined = kind.load(sources, asked.function, cache, names_for_a_model(task, original))
    if hasattr(kind, "writes_outputs"):
        writes = kind.writes_outputs(sources)
        if writes is None:
            writes = len(_required(defined)) != len(_required(task.reference))
        return LoadedKernel(functools.partial(defined, **asked.args), writes or asked.out_param)
    return kernel_of(defined, asked, spec, task, original, device)


def kernel_of(
    defined: Any,
    asked: Candidate,
    spec: Spec,
    task: Task,
    original: Module | None,
    device: torch.device,
) -> LoadedKernel:
    """Makes a kernel of whatever a file or a module defines under the kernel's name."""
    args = asked.args
    if asked.factory:
        defined, args = _made_by(defined, spec.shape, args), {}
    if inspect.isclass(defined) and issubclass(defined, Module):
        new = functools.partial(built_like, defined, asked.args, original, task, spec, device)

        def with_task_weights() -> LoadedKernel:
            assert original is not None
            copy_weights(original, model := new())
            return LoadedKernel(model, asked.out_param, model)

        model = new()
        has_weights = original is not None and original.state_dict()
        return LoadedKernel(
            model, asked.out_param, model, with_task_weights if has_weights else None
        )
    if is_autograd(defined):
        defined = defined.apply
    if _tvm.is_from_tvm(defined):
        if args:
            raise TypeError("a TVM function takes no candidate.args. Give them to a factory")
        return LoadedKernel(_tvm.compiled(defined, device), out_param=True)
    if type(defined).__module__.startswith("triton."):
        raise TypeError("a Triton kernel needs a grid. Name the Python function that launches it")
    if not callable(defined):
        raise TypeError(f"the kernel is a {type(defined).__name__}, which cannot be called")
    # A region's shape has no sizes of its own, and lists its inputs' under their names.
    has_sizes = any(isinstance(size, int) for size in spec.shape.values())
    if has_sizes and set(map(str.lower, _required(defined))) == set(map(str.lower, spec.shape)):
        hint = ". Add candidate.factory=true" if asked.name else ""
        raise TypeError(f"it takes the shape and not the inputs{hint}")
    return LoadedKernel(functools.partial(defined, **args), asked.out_param)


def _made_by(factory: Callable[..., Any], shape: dict[str, Any], args: dict[str, Any]) -> Any:
    """Calls the factory with the sizes: by name in any letter case, or else in the task's order."""
    sizes = {dim.lower(): size for dim, size in shape.items()}
    parameters = inspect.signature(factory).parameters
    if not all(name.lower() in sizes or name in args for name in _required(factory)):
        return factory(*shape.values(), **args)
    named = {name: sizes[name.lower()] for name in parameters if name.lower() in sizes}
    return factory(**named | args) if named or not parameters else factory(**shape, **args)


def _required(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # it is not written in Python
        return []
    starred = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [p.name for p in parameters if p.default is p.empty and p.kind not in starred]
