"""A FlashInfer-Bench or SOL-ExecBench definition (JSON), with its workloads (JSONL)."""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from harness.core.request import TaskRequest
from harness.core.spec import Sources
from harness.engine.tasks.loaders._safetensors import read_tensor
from harness.engine.tasks.sources import import_entry, shown_path
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs
from harness.system.errors import BadInput
from harness.system.files import read_text

SUFFIX = ".json"
MARK = r'\A(?=[\s\S]*"axes"\s*:)(?=[\s\S]*"outputs"\s*:|[\s\S]*"reference"\s*:)'
ENTRIES = ("definition.json",)
KEYS = ("workloads",)

Record = dict[str, Any]


def gather(path: Path, asked: TaskRequest) -> Sources:
    own = path.with_suffix(".jsonl")
    # FlashInfer-Bench keeps workloads/OP/NAME.jsonl beside definitions/OP/NAME.json.
    mirrored = Path(*("workloads" if part == "definitions" else part for part in own.parts))
    usual = [own, mirrored, path.with_name("workload.jsonl"), path.with_name("workloads.jsonl")]
    workloads = (
        [Path(asked.workloads)] if asked.workloads else [each for each in usual if each.is_file()]
    )
    return Sources(
        path.name, {each.name: read_text(each) for each in (path, *workloads[:1])}, str(path.parent)
    )


def load(sources: Sources, asked: TaskRequest, cache: Path) -> list[Task]:
    where = shown_path(sources)
    definition = _parsed(sources.texts[sources.entry], where)
    with _expecting(where):
        free = [name for name, axis in definition["axes"].items() if axis["type"] == "var"]
        specs = {
            name: (spec["shape"], spec["dtype"]) for name, spec in definition["inputs"].items()
        }
        code = Sources("reference.py", {"reference.py": definition["reference"] + "\n"})
    try:
        names = vars(import_entry(code, cache))
    except BadInput as error:
        raise BadInput(f"{where}, in its reference{str(error).partition('.py')[2]}") from error
    if not callable(names.get("run")):
        raise BadInput(f"{where}: expected the reference to define run().")
    # A tool that sorts a file's keys would otherwise swap the inputs.
    if set(order := list(inspect.signature(names["run"]).parameters)) == set(specs):
        specs = {name: specs[name] for name in order}
    tasks = []
    for place, workload in _workloads(sources) or [(where, {"axes": asked.shape})]:
        with _expecting(place):
            if missing := [name for name in free if name not in workload["axes"]]:
                fix = f"Add task.shape.{missing[0]}=N, or name the workloads in task.workloads."
                raise BadInput(f"{place}: expected a size for {', '.join(missing)}. {fix}")
            shape = {name: _whole(name, workload["axes"][name], place) for name in free}
        maker = _Maker(definition, specs, workload.get("inputs") or {}, names, sources, place)
        tasks.append(Task(shape, maker, names["run"], dtype=None, names=names))
    return tasks


def _workloads(sources: Sources) -> list[tuple[str, Record]]:
    workloads = []
    for name, text in sources.texts.items():
        for number, line in enumerate(text.split("\n") if name != sources.entry else [], 1):
            if line.strip():
                record = _parsed(line, name, number)
                # A trace wraps its workload.
                workloads.append((f"{name}, line {number}", record.get("workload", record)))
    return workloads


def _whole(name: str, value: Any, where: str) -> int:
    """Returns the value as a whole number, which may also be written as 4096.0 or "4096"."""
    if not re.fullmatch(r"[0-9]+(\.0*)?", str(value)):
        raise BadInput(f"{where}: expected a whole number for {name}, not {value!r}.")
    return int(float(value))


def _parsed(text: str, where: str, first_line: int = 1) -> Record:
    try:
        # Files that were joined keep a byte-order mark in the middle.
        record = json.loads(text.lstrip("\ufeff"))
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise BadInput(f"{where}, line {line}: expected JSON: {error.msg}.") from error
    if not isinstance(record, dict):
        raise BadInput(f"{where}, line {first_line}: expected a JSON object.")
    return record


@contextlib.contextmanager
def _expecting(where: str) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except KeyError as error:
        raise BadInput(f"{where}: expected the key {error}.") from error
    except (TypeError, AttributeError, ValueError, NameError, SyntaxError) as error:
        raise BadInput(f"{where}: a value is not of the expected kind: {error}.") from error


class _Maker:
    def __init__(
        self,
        definition: Record,
        specs: dict[str, tuple[Any, str]],
        given: Record,
        names: dict[str, Any],
        sources: Sources,
        where: str,
    ) -> None:
        self._definition, self._specs, self._given = definition, specs, given
        self._names, self._folder, self._where = names, Path(sources.folder or ""), where

    def __call__(self, /, *, dtype: torch.dtype, device: torch.device, **shape: int) -> Inputs:
        with _expecting(self._where):
            axes = self._axes(shape)
            scalars = {k: v["value"] for k, v in self._given.items() if v["type"] == "scalar"}
            entry = self._definition.get("custom_inputs_entrypoint")
            generate = self._names[entry] if entry else None
        custom: Callable[[], Record] = functools.cache(
            lambda: generate(axes | scalars, device) if generate else {}
        )
        inputs = []
        for name, (dims, kind) in self._specs.items():
            source = self._given.get(name, {"type": "custom" if name in custom() else "random"})
            made = custom() if source["type"] == "custom" else scalars
            with _expecting(self._where):
                if source["type"] in ("custom", "scalar"):
                    inputs.append(made[name])
                    continue
                sizes = [
                    axes[dim]
                    if dim in axes
                    else _whole(f"an axis or a size in {name}", dim, self._where)
                    for dim in dims or []
                ]
                if dims is None:
                    raise BadInput(f"{self._where}: expected a value for the scalar {name}.")
                inputs.append(self._tensor(name, source, sizes, kind).to(device))
        return tuple(inputs)

    def _axes(self, shape: dict[str, int]) -> dict[str, int]:
        listed = self._definition["axes"].items()
        axes = shape | {
            name: _whole(name, axis["value"], self._where)
            for name, axis in listed
            if axis["type"] == "const"
        }
        for name, axis in listed:
            if axis["type"] == "expr":
                axes[name] = int(eval(axis["expression"], {}, axes))
        for constraint in self._definition.get("constraints") or []:
            # Some speak of the inputs' values, or are prose.
            with contextlib.suppress(NameError, SyntaxError):
                if not eval(constraint, {}, axes):
                    raise BadInput(f"{self._where}: the shape breaks {constraint}.")
        return axes

    def _tensor(self, name: str, source: Record, sizes: list[int], kind: str) -> torch.Tensor:
        dtype = getattr(torch, kind, None)
        if not isinstance(dtype, torch.dtype) or kind.startswith("float4"):
            raise BadInput(f"{self._where}: {name} is {kind}, which cannot be generated yet.")
        if source["type"] == "safetensors":
            paths = [folder / source["path"] for folder in (self._folder, *self._folder.parents)]
            if not (existing := [path for path in paths if path.is_file()]):
                raise BadInput(
                    f"{self._where}: {name} comes from {source['path']}, which is not in "
                    f"{self._folder} or a folder above it."
                )
            return read_tensor(existing[0], source["tensor_key"], sizes, dtype)
        if source["type"] != "random":
            raise BadInput(
                f"{self._where}: expected random, scalar, safetensors or custom for {name}."
            )
        if dtype.is_floating_point:
            return torch.randn(sizes, dtype=dtype if dtype.itemsize > 1 else torch.float16).to(
                dtype
            )
        return torch.randint(2 if dtype == torch.bool else 128, sizes, dtype=dtype)
