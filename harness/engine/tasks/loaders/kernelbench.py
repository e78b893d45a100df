"""A KernelBench problem: `Model`, `get_inputs` and `get_init_inputs`.

Its shape is the whole numbers, and tuples of them, that it spells out at its top level.
"""

import ast
from pathlib import Path
from typing import Any

import torch

from harness.core.request import TaskRequest
from harness.core.spec import Sources
from harness.engine.placing import placed_on
from harness.engine.tasks.sources import import_entry, parse_entry, shown_path
from harness.engine.tasks.statements import bound_names, needed_statements
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, map_tensors
from harness.system.errors import BadInput

SUFFIX = ".py"
MARK = r"^def get_(init_)?inputs\b"

_REQUIRED = ("Model", "get_inputs", "get_init_inputs")
_DTYPES = ("fp64", "fp32", "bf16", "fp16")


def load(sources: Sources, asked: TaskRequest, cache: Path) -> list[Task]:
    tree = parse_entry(sources)
    defined = set().union(*map(bound_names, tree.body))
    if missing := [name for name in _REQUIRED if name not in defined]:
        raise BadInput(f"{shown_path(sources)}: expected {' and '.join(missing)}.")
    statements = needed_statements(tree, _REQUIRED)
    with placed_on(torch.device("meta")):
        names = dict(vars(import_entry(sources, cache, statements)))
    spelled = {name: each for each in statements for name in _in_order(each)}
    sizes = {n: names[n] for n, each in spelled.items() if _is_literal(each) and _is_size(names[n])}
    shape = {name: list(size) if isinstance(size, tuple) else size for name, size in sizes.items()}
    # Torch.compile would take a class that is defined again for another, and compile again.
    modules: dict[str, dict[str, Any]] = {}

    def make_inputs(*, dtype: torch.dtype, device: torch.device, **given: Any) -> Inputs:
        key = repr((given, device))
        if key not in modules:
            values = {name: type(sizes[name])(size) for name, size in given.items()}
            edited = [part for each in statements for part in (each, *_resets(each, values))]
            modules[key] = vars(import_entry(sources, cache, edited))
            names.update(modules[key])
            torch.manual_seed(torch.initial_seed())  # the file may have drawn numbers, this once
        module = modules[key]
        inputs = (module["Model"](*module["get_init_inputs"]()), *module["get_inputs"]())
        if dtype == torch.float32:
            return inputs
        return tuple(map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, inputs))

    return [Task(shape, make_inputs, _forward, dtype="fp32", dtypes=_DTYPES, names=names)]


def _forward(model: torch.nn.Module, *inputs: Any) -> Any:
    return model(*inputs)


def _in_order(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return []
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    stored = [node for node in names if node.id in bound_names(statement)]
    return [node.id for node in sorted(stored, key=lambda node: node.col_offset)]


def _is_literal(statement: ast.stmt) -> bool:
    """Says whether the statement assigns a value that uses no names, such as `n = 2 * 4096`.

    A size that is derived from others follows them instead.
    """
    value = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
    return value is not None and not any(isinstance(node, ast.Name) for node in ast.walk(value))


def _is_size(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(type(each) is int for each in items)


def _resets(statement: ast.stmt, values: dict[str, Any]) -> list[ast.stmt]:
    names = [name for name in _in_order(statement) if name in values]
    return ast.parse("\n".join(f"{name} = {values[name]!r}" for name in names)).body
