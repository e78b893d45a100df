"""A GPU MODE problem: `task.yml` lists its files and shapes, and `reference.py` does the rest."""

import dataclasses
import inspect
from pathlib import Path
from typing import Any

import torch

from harness.core.request import TaskRequest
from harness.core.spec import Sources
from harness.engine.placing import placed_on
from harness.engine.tasks.sources import import_entry, shown_path
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs, map_tensors, tensors_in
from harness.system.errors import BadInput, NoFloor
from harness.system.files import read_text

SUFFIX = ".yml"
MARK = r"\A(?=[\s\S]*^files\s*:)(?=[\s\S]*^(benchmarks|tests)\s*:)"
ENTRIES = ("task.yml",)

_REQUIRED = ("generate_input", "ref_kernel", "check_implementation")
# The submission's place, and the program that the harness stands in for.
_LEFT_OUT = ("submission.py", "eval.py")


def gather(path: Path, asked: TaskRequest) -> Sources:
    texts = {path.name: read_text(path)}
    for file in _listed(_parsed(texts[path.name], str(path)), "files", str(path)):
        if not all(isinstance(file.get(key), str) for key in ("name", "source")):
            raise BadInput(f"{path}: expected a name and a source for each of its files.")
        if file["name"] not in _LEFT_OUT and file["source"] != "@SUBMISSION@":
            texts[file["name"]] = read_text(path.parent / file["source"])
    return Sources(path.name, texts, str(path.parent))


def load(sources: Sources, asked: TaskRequest, cache: Path) -> list[Task]:
    where = shown_path(sources)
    problem = _parsed(sources.texts[sources.entry], where)
    if problem.get("multi_gpu"):
        raise NoFloor(f"{where} spans several GPUs.")
    if "reference.py" not in sources.texts:
        raise BadInput(f"{where}: expected reference.py among its files.")
    module = import_entry(dataclasses.replace(sources, entry="reference.py"), cache)
    if missing := [name for name in _REQUIRED if not callable(getattr(module, name, None))]:
        raise BadInput(f"{where}: expected reference.py to define {', '.join(missing)}.")
    is_seeded = "seed" in inspect.signature(module.generate_input).parameters

    def make_inputs(*, dtype: torch.dtype, device: torch.device, **shape: Any) -> Inputs:
        seed = {"seed": torch.initial_seed() % 2**31} if is_seeded else {}
        return (module.generate_input(**shape, **seed),)

    def check(outputs: Any, expected: Any, inputs: Inputs) -> str | bool:
        # It runs the reference again, which may write where the kernel's answer lies.
        data = map_tensors(torch.clone, inputs[0])
        with placed_on(tensors_in(outputs)[0].device):
            said = module.check_implementation(data, outputs)
        is_right, why = (
            said if isinstance(said, tuple) else (said is True or said in ("", None), said)
        )
        return bool(is_right) or (why if why and isinstance(why, str) else False)

    shapes = _shapes(problem, "benchmarks" if problem.get("benchmarks") else "tests", where)
    has_both = problem.get("benchmarks") and problem.get("tests")
    tests = (
        [each for each in _shapes(problem, "tests", where) if each not in shapes]
        if has_both
        else []
    )
    if (ranking_by := problem.get("ranking_by", "last")) not in ("last", "mean", "geom"):
        raise BadInput(f"{where}: expected ranking_by to be last, mean or geom.")
    folder = str(Path(module.__file__ or "").parent)
    return [
        Task(
            shape,
            make_inputs,
            module.ref_kernel,
            dtype=None,
            check=check,
            names=vars(module),
            kernels_import_from=folder,
            tests=tuple(tests),
            ranking_by=ranking_by,
        )
        for shape in shapes
    ]


def _shapes(problem: dict[str, Any], key: str, where: str) -> list[dict[str, Any]]:
    cases = _listed(problem, key, where)
    return [{str(dim): size for dim, size in case.items() if dim != "seed"} for case in cases]


def _parsed(text: str, where: str) -> dict[str, Any]:
    try:
        import yaml
    except ModuleNotFoundError as error:
        raise BadInput(f"{where} takes PyYAML to read. Add env.packages=[pyyaml].") from error
    try:
        problem = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise BadInput(f"{where}: expected YAML: {' '.join(str(error).split())}") from error
    if not isinstance(problem, dict):
        raise BadInput(f"{where}: expected keys such as files and benchmarks.")
    return problem


def _listed(problem: dict[str, Any], key: str, where: str) -> list[dict[str, Any]]:
    items = problem.get(key)
    if not (items and isinstance(items, list) and all(isinstance(each, dict) for each in items)):
        raise BadInput(f"{where}: expected {key} to be a list of mappings.")
    return items
