"""The harness's own task file, which the catalogue uses too."""

import re
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.core.dtypes import TORCH_NAMES, parse_dtype
from harness.core.request import TaskRequest
from harness.core.spec import Sources
from harness.engine.tasks.sources import import_entry
from harness.engine.tasks.task import Task
from harness.system.errors import BadInput

SUFFIX = ".py"
MARK = r"\A(?![\s\S]*^(GRADER_SHAPES|def get_inputs)\b)[\s\S]*\bmake_inputs\b"

_REQUIRED = ("make_inputs", "reference")
_OPTIONAL = ("work", "library", "check", "slices", "backward_work")


def load(sources: Sources, asked: TaskRequest, cache: Path) -> list[Task]:
    module = import_entry(sources, cache)
    functions: dict[str, Any] = {
        name: getattr(module, name, None) for name in _REQUIRED + _OPTIONAL
    }
    missing = [name for name in _REQUIRED if not callable(functions[name])]
    if missing:
        raise BadInput(f"{module.__file__} is not a task file: it lacks {', '.join(missing)}.")
    task = Task(
        shape=_shape(module, "SHAPE"),
        cpu_shape=_shape(module, "CPU_SHAPE"),
        dtype=parse_dtype(str(getattr(module, "DTYPE", "bf16"))),
        dtypes=tuple(parse_dtype(str(each)) for each in getattr(module, "DTYPES", TORCH_NAMES)),
        gradients=getattr(module, "GRADIENTS", None),
        summary=(module.__doc__ or "").strip().partition("\n")[0],
        names=vars(module),
        **functions,
    )
    return [task]


def _shape(module: ModuleType, name: str) -> dict[str, Any]:
    shape = getattr(module, name, {})
    if not isinstance(shape, dict) or not all(re.fullmatch(r"\w+", str(dim)) for dim in shape):
        raise BadInput(f"{module.__file__}: {name} must be a dict from names to sizes.")
    return shape
