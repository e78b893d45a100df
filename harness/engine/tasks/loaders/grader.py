"""A benchmark's grader, `tests/verify_env.py`. Only what the task needs of it is executed."""

import ast
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.core.request import TaskRequest
from harness.core.spec import Sources
from harness.engine.internals import tree_leaves
from harness.engine.tasks.sources import import_entry, parse_entry, shown_path
from harness.engine.tasks.statements import bound_names, needed_statements
from harness.engine.tasks.task import OneNumber, Task
from harness.engine.tensors import Inputs
from harness.system.errors import BadInput, NoFloor, unknown

SUFFIX = ".py"
MARK = r"^\s*GRADER_SHAPES\b|^def canonical_work\b"
ENTRIES = ("tests/verify_env.py", "verify_env.py")
KEYS = ("reference", "args", "unit")

_UNITS = {"GB/s": "bytes", "TFLOP/s": "flops"}
_CONTAINER_FOLDER = "/app"
_USUAL_SEED = 7


def load(sources: Sources, asked: TaskRequest, cache: Path) -> list[Task]:
    tree, where = parse_entry(sources), shown_path(sources)
    defined = [name for statement in tree.body for name in sorted(bound_names(statement))]
    maker = next((name for name in ("_mk", "_make") if name in defined), None)
    lacks = "" if "canonical_work" in defined or asked.floor_us else "it has no canonical_work"
    if lacks and not (maker and "GRADER_SHAPES" in defined):
        raise NoFloor(f"{lacks}. Give its floor with task.floor_us.")
    if "GRADER_SHAPES" not in defined:
        raise BadInput(f"{where}: expected GRADER_SHAPES, a list of tuples.")
    sizing = _names(sources, tree, cache, ["GRADER_SHAPES", "canonical_work"])
    declared = sizing.get("canonical_work")

    @functools.cache
    def code(device: torch.device | None) -> dict[str, Any]:
        """Loads the maker and the reference for one device.

        They are loaded apart from the shapes, so that a grader is sized even where its reference
        cannot be imported. Tensors at the file's top level belong to a device, so each device gets
        its own load.
        """
        if maker is None:
            raise BadInput(f"{where}: expected _mk or _make, which returns the inputs.")
        reference = _reference_name(asked, defined, where)
        typed = [*asked.args, asked.library or ""]
        mentioned = [name for name in defined if any(name in text for text in typed)]
        names.update(_names(sources, tree, cache, [maker, reference, *mentioned]))
        return {"maker": names[maker], "reference": names[reference]}

    names: dict[str, Any] = {}
    shapes = _shapes(sizing["GRADER_SHAPES"], declared or code(None)["maker"], where)
    work = None
    if declared:
        work = OneNumber(functools.partial(_call_with_shape, declared), _unit(asked, sources, tree))
    call = _Adapter(code, names, asked.args)
    return [
        Task(shape, call.inputs, call.reference, work, dtype=None, names=names, lacks_work=lacks)
        for shape in shapes
    ]


def _names(sources: Sources, tree: ast.Module, cache: Path, wanted: list[str]) -> dict[str, Any]:
    statements = needed_statements(tree, wanted)
    try:
        return vars(import_entry(sources, cache, statements, _CONTAINER_FOLDER))
    except BadInput as error:
        edits = [each for each in tree.body if ast.unparse(each).startswith("sys.path")]
        if not (edits and isinstance(error.__cause__, ImportError)):
            raise
    # The import may be one that the grader's own changes to the path make possible.
    used = {node.id for each in edits for node in ast.walk(each) if isinstance(node, ast.Name)}
    statements = sorted(
        [*needed_statements(tree, {*wanted, *used}), *edits], key=lambda s: s.lineno
    )
    return vars(import_entry(sources, cache, statements, _CONTAINER_FOLDER))


def _reference_name(asked: TaskRequest, defined: list[str], where: str) -> str:
    if asked.reference:
        if asked.reference not in defined:
            raise unknown(f"task.reference in {where}:", asked.reference, defined)
        return asked.reference
    usual = ["_ref", "ref_fp32", "ref_mla", *(name for name in defined if name.startswith("ref_"))]
    if first := next((name for name in usual if name in defined), None):
        return first
    raise BadInput(f"{where}: expected _ref or ref_*. Name the reference with task.reference.")


def _shapes(listed: Any, function: Callable[..., Any], where: str) -> list[dict[str, Any]]:
    """Returns the listed shapes as dicts, with dimensions named by `function`'s parameters."""
    if not isinstance(listed, list | tuple) or not listed:
        raise BadInput(f"{where}: GRADER_SHAPES must be a list of tuples, with at least one.")
    names = [each.name for each in _positional(function) if each.name != "seed"]
    shapes = []
    for sizes in listed:
        if not isinstance(sizes, dict):
            values = sizes if isinstance(sizes, list | tuple) else [sizes]
            sizes = {names[i] if i < len(names) else f"dim{i}": v for i, v in enumerate(values)}
        shapes.append({dim: list(v) if isinstance(v, tuple) else v for dim, v in sizes.items()})
    return shapes


def _unit(asked: TaskRequest, sources: Sources, tree: ast.Module) -> str | None:
    if asked.name.startswith("dist-") and asked.unit != "flops":
        return "link_bytes"
    if asked.unit:
        return asked.unit
    nodes = list(ast.walk(tree))
    prose = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    strings = [n.value for n in nodes if isinstance(n, ast.Constant) and id(n) not in prose]
    for text in (sources.texts[sources.entry], " ".join(map(str, strings))):
        mentioned = [unit for mark, unit in _UNITS.items() if mark in text]
        if len(mentioned) == 1:
            return mentioned[0]
    return None if "GB/s" in sources.texts[sources.entry] else "flops"


class _Adapter:
    """Fits a shape to the maker, and what the maker returns to the reference."""

    def __init__(
        self,
        code: Callable[[torch.device], dict[str, Any]],
        names: dict[str, Any],
        args: tuple[str, ...],
    ) -> None:
        self._code, self._names, self._args = code, names, args
        self._keywords: dict[str, Any] = {}

    def inputs(self, /, *, dtype: torch.dtype, device: torch.device, **shape: Any) -> Inputs:
        maker, self._reference = self._code(device)["maker"], self._code(device)["reference"]
        made = _call_with_shape(maker, shape, seed=torch.initial_seed() or _USUAL_SEED)
        # Any call has the same arguments, so one that returns them reads what was typed.
        typed = f"(lambda *a, **k: (a, k))({', '.join(self._args)})"
        extra, self._keywords = eval(typed, self._names | shape) if self._args else ((), {})
        wanted = [each for each in _positional(self._reference) if each.name not in self._keywords]
        required = [each.name for each in wanted if each.default is each.empty]
        if isinstance(made, dict) and set(made) <= {each.name for each in wanted}:
            made = [made[each.name] for each in wanted if each.name in made]
        given = list(made) if isinstance(made, list | tuple) else [made]
        given = [
            *_arguments_in(given, range(len(required) - len(extra), len(wanted) - len(extra) + 1)),
            *extra,
        ]
        for name in required[len(given) :]:
            if name not in shape:
                raise BadInput(f"the reference also takes {name}. Give it in task.args=[...].")
            given.append(shape[name])
        return tuple(given if _takes_any(self._reference) else given[: len(wanted)])

    def reference(self, *inputs: Any) -> Any:
        return self._reference(*inputs, **self._keywords)


def _arguments_in(made: list[Any], counts: range) -> list[Any]:
    """Returns the reference's arguments among what the maker made.

    They are all of it, or all its leaves, or a tuple within it: the first of a fitting length.
    """
    inner = [list(each) for each in made if isinstance(each, list | tuple)]
    leaves = list(tree_leaves(made))
    for arguments in (made, leaves, *inner):
        if len(arguments) in counts:
            return arguments
    return leaves if len(made) < counts.start <= len(leaves) else made


def _call_with_shape(function: Callable[..., Any], shape: dict[str, Any], **optional: Any) -> Any:
    """Calls the function with the shape's sizes.

    They go by name where it uses the dimensions' names, or else in order, as many as it takes.
    """
    parameters = inspect.signature(function).parameters
    keywords = {name: value for name, value in optional.items() if name in parameters}
    own = [each for each in _positional(function) if each.name not in optional]
    if _takes_any(function):
        return function(*shape.values(), **keywords)
    if len(own) < len(shape) and all(each.name in shape for each in own):
        return function(*(shape[each.name] for each in own), **keywords)
    return function(*list(shape.values())[: len(own)], **keywords)


def _positional(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _takes_any(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.kind == each.VAR_POSITIONAL for each in parameters)
