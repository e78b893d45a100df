"""Writes the task file for `task=expr`, so that an expression is stored and replayed like any."""

import ast
import keyword

from harness.core.request import TaskRequest
from harness.core.spec import Sources
from harness.system.errors import BadInput

_FILE = """\
import math

import torch
import torch.nn.functional as F

SHAPE = {shape!r}


def make_inputs(*, dtype, device, **shape):
    return [{inputs}]


def reference({names}):
    return {expression}
"""


def expression_sources(asked: TaskRequest) -> Sources:
    try:
        expression = ast.unparse(ast.parse((asked.expr or "").strip(), mode="eval"))
    except (SyntaxError, ValueError) as error:
        raise BadInput(f"task.expr is not a Python expression: {error.args[0]}.") from error
    if not asked.inputs:
        raise BadInput("task.expr needs its inputs' shapes, such as task.inputs={A:[64,64]}.")
    inputs = [_input(name, value, asked) for name, value in asked.inputs.items()]
    used = {size for value in asked.inputs.values() if isinstance(value, list) for size in value}
    text = _FILE.format(
        shape={dim: 1 for dim in asked.shape if dim in used},
        inputs=", ".join(inputs),
        names=", ".join(asked.inputs),
        expression=f"({expression})",
    )
    return Sources("expr.py", {"expr.py": text})


def _input(name: str, value: object, asked: TaskRequest) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise BadInput(f"{name!r} in task.inputs is not a Python name.")
    if isinstance(value, int | float):
        return repr(value)
    if not isinstance(value, list):
        raise BadInput(f"task.inputs.{name} must be a list of sizes, or a number.")
    for size in value:
        if not (size in asked.shape if isinstance(size, str) else type(size) is int and size > 0):
            raise BadInput(
                f"task.inputs.{name} holds {size!r}. A size is a whole number above zero, or a "
                "name that task.shape gives one."
            )
    sizes = ", ".join(f"shape[{size!r}]" if isinstance(size, str) else str(size) for size in value)
    return f"torch.randn([{sizes}], dtype=dtype if dtype.itemsize > 1 else None).to(dtype)"
