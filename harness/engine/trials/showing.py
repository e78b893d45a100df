"""Says how a task's kernel is called, and what it must compute."""

import inspect
from typing import Any

import torch

from harness.core.events import TaskShown
from harness.core.spec import Spec
from harness.engine.checking.expected import Expected
from harness.engine.checking.inputs import SeededInputs
from harness.engine.checking.reference import Reference
from harness.engine.kernels.candidates._building import LoadedKernel
from harness.engine.tasks.catalogue import reference_text
from harness.engine.tasks.task import Task
from harness.engine.tensors import dtype_name, models_in
from harness.engine.trials.settings import applied


def task_shown(task: Task, spec: Spec, device: torch.device) -> TaskShown:
    with applied(spec.request, device):
        seeded = SeededInputs(task, spec, device)
        inputs, forms = seeded.fresh(), Expected(Reference(task, seeded), wide=False).forms
    forward = task.passes.forward if task.passes else task
    names = list(inspect.signature(forward.reference).parameters)
    if task.passes:
        names = [*names[: task.passes.count], *(f"grad_{i}" for i in range(len(inputs)))]
    arguments = LoadedKernel(print).arguments(inputs)
    if models := models_in(inputs[:1]):
        weights = [name.replace(".", "_") for name, _ in models[0].named_parameters()]
        names = [*(f"x{i}" for i in range(len(inputs) - 1)), *weights]
    names += [f"x{i}" for i in range(len(names), len(arguments))]
    given = ", ".join(
        f"{name}: {_form(each)}" for name, each in zip(names, arguments, strict=False)
    )
    returned = ", ".join(_tensor(shape, dtype) for shape, dtype, _ in forms)
    return TaskShown(f"run({given}) -> {returned}", _reference_of(spec))


def _reference_of(spec: Spec) -> str:
    texts = spec.sources.texts
    if spec.request.task.expr:
        return spec.request.task.expr
    if spec.is_built_in:
        return reference_text(texts[spec.sources.entry])
    return "\n\n".join(f"# {name}\n{text}" for name, text in texts.items())


def _form(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        strides = "" if value.layout != torch.strided or value.is_contiguous() else value.stride()
        return _tensor(tuple(value.shape), value.dtype) + (f" strides {strides}" if strides else "")
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_form, value))})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_form(each)}' for key, each in value.items())}}}"
    return repr(value)[:80]


def _tensor(shape: tuple[int, ...], dtype: torch.dtype) -> str:
    return f"{dtype_name(dtype) or str(dtype).removeprefix('torch.')}{list(shape)}"
