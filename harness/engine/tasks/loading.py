"""Gathers the Sources of a request's task, and loads Tasks from them."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.core.request import TRACE, TaskRequest
from harness.core.spec import Sources, Spec
from harness.engine.placing import placed_on
from harness.engine.tasks.backward import backward_task, training_task
from harness.engine.tasks.catalogue import builtin_sources
from harness.engine.tasks.expression import expression_sources
from harness.engine.tasks.finding import entry_in
from harness.engine.tasks.loaders import loader_of
from harness.engine.tasks.models import model_sources
from harness.engine.tasks.sources import parse_entry, shown_path, user_sources
from harness.engine.tasks.task import Task
from harness.system.errors import BadInput, explain
from harness.system.files import read_text

# Everything else runs without autograd, which would keep what a model's weights need.
_TAKES_A_GRADIENT = re.compile(r"\b(grad|vjp|jacobian)\(|\.backward\(")
_FORMATS = (
    "expected a task file (make_inputs, reference), a grader (GRADER_SHAPES), a KernelBench "
    "problem (Model, get_inputs), a JSON definition (axes, inputs, reference) or GPU MODE's "
    "task.yml."
)


def sources_of(asked: TaskRequest) -> Sources:
    if asked.name == TRACE:
        raise BadInput("a trace is many tasks. Use: harness rank task=trace task.path=FILE")
    if asked.expr is not None:
        return expression_sources(asked)
    if asked.model is not None:
        return model_sources(asked)
    if asked.path is None:
        return builtin_sources(asked.name)
    path = Path(asked.path)
    path = entry_in(path) or path
    if path.is_dir():
        raise BadInput(f"{path} is a folder of tasks, and this takes one.")
    gather = getattr(loader_of(path.name, read_text(path)), "gather", None)
    return gather(path, asked) if gather else user_sources(path)


def tasks_of(sources: Sources, asked: TaskRequest, cache: Path) -> list[Task]:
    """Returns a Task for each shape that the file lists. This runs user code in this process."""
    loader = loader_of(sources.entry, sources.texts[sources.entry])
    if loader is None:
        if sources.entry.endswith(".py"):
            parse_entry(sources)  # a syntax error is the better explanation
        raise BadInput(f"{shown_path(sources)}: {_FORMATS}")
    tasks = loader.load(sources, asked, cache)
    if any(_TAKES_A_GRADIENT.search(text) for text in sources.texts.values()):
        tasks = [
            dataclasses.replace(task, reference=torch.enable_grad()(task.reference))
            for task in tasks
        ]
    if asked.phase == "train" and not asked.model:
        return [training_task(task, asked.name) for task in tasks]
    return [backward_task(task, asked.name) if asked.backward else task for task in tasks]


def load_task(spec: Spec, cache: Path, device: torch.device) -> Task:
    """Returns the Spec's task, ready for a trial on this device."""
    task = tasks_of(spec.sources, spec.request.task, cache)[spec.listed_shape]
    if task.backward:
        task.backward.forward = _fitted(task.backward.forward, spec, device)
    return _fitted(task, spec, device)


def _fitted(task: Task, spec: Spec, device: torch.device) -> Task:
    if device.type != "cuda" and any("cuda" in text for text in spec.sources.texts.values()):
        task = dataclasses.replace(task, reference=_placed(task.reference, device))
    if text := spec.request.task.library:
        library = _library_call(task, text)
        library = task.training.both_passes(library) if task.training else library
        task = dataclasses.replace(task, library=library)
    return task


def named_function(task: Task, text: str) -> Callable[..., Any]:
    """Returns the function that `task.library` gives as `text`: a name, or a lambda."""
    try:
        function: Callable[..., Any] = eval(
            text, {"torch": torch, "F": torch.nn.functional} | task.names
        )
    except Exception as error:
        raise BadInput(f"task.library={text}: {explain(error)}") from error
    if not callable(function):
        raise BadInput(f"task.library={text} is not a function.")
    return function


def _library_call(task: Task, text: str) -> Callable[..., Any]:
    # Not before its first call: a grader's names exist only once its inputs have been made.
    function = functools.cache(lambda: named_function(task, text))

    def call(first: Any, *rest: Any) -> Any:
        is_model = isinstance(first, torch.nn.Module)
        return function()(*rest) if is_model else function()(first, *rest)

    return call


def _placed(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*inputs: Any) -> Any:
        with placed_on(device):
            return function(*inputs)

    return call
