"""Writes a stored run as one file, which is a task file and measures itself with torch alone."""

import ast
import dataclasses
import re
from typing import Any

from harness.core.dtypes import TORCH_NAMES
from harness.core.figures import short_id
from harness.core.implementations import LoggedImplementation, implementations_in
from harness.core.logged_sweeps import LoggedRegion
from harness.core.request import TaskRequest
from harness.core.results import GRAPHED
from harness.core.run import Run
from harness.core.spec import Sources, Spec
from harness.pipeline.copied_code import copied_code
from harness.report.templates import render_code
from harness.runner.models import as_operators
from harness.runner.pools import DEFAULT_POOL
from harness.system.errors import BadInput
from harness.system.observer import Observer
from harness.tracking.records import Records

_COMPILED = ("compile", "max_autotune", "max_autotune_graphs", "autocast")
# After matrix work a GPU rests this long before each sample, as it does at most in a trial.
_REST_S = 0.1
_FUTURE = re.compile(r"^from __future__ import .*\n", re.MULTILINE)
_AS_A_PROGRAM = re.compile(r"^if __name__ == .__main__.:", re.MULTILINE)


def extracted(records: Records, run: Run, trust: bool, observer: Observer) -> tuple[str, list[str]]:
    """Returns the file's text, and sentences that say what it leaves out."""
    if run.is_summary:
        raise BadInput(f"that is a sweep. `harness show {short_id(run)}` lists its runs.")
    if why := LoggedRegion.of(run).why_no_task:
        raise BadInput(f"run {short_id(run)} has no task to extract, since {why}.")
    spec = records.spec(run)
    if spec and spec.region and not run.time_us:
        return spec.sources.texts[spec.sources.entry], [
            "it has no time, so this is the task alone."
        ]
    if spec is None or not run.time_us:
        raise BadInput(f"run {run.run_id} has no timed incumbent and stored task to extract.")
    asked = spec.request.task
    if asked.phase == "train" and not asked.model:
        raise BadInput("both passes together cannot be written out. Extract each pass's own run.")
    said, is_recorded = [], not _stands_alone(spec.sources)
    if is_recorded:
        if not (trust or records.journal.is_own(run.journal_id)):
            raise BadInput("this run is someone else's, and its task would be run. Add --trust.")
        spec = _as_recorded(spec, observer)
        said.append("the file has the operators that the reference ran, and none of its Python.")
    timed = [each for each in implementations_in(run) if each.time_us]
    rewritten = {} if is_recorded else _rewritten(records.files(run), timed)
    kept = {
        each.name: round(each.time_us or 0, 2)
        for each in timed
        if each.name in rewritten or _can_run(each.name, run, is_recorded)
    }
    if not kept:
        names = ", ".join(each.name for each in timed)
        raise BadInput(f"none of {names} can be written out. Replay it with eager too.")
    request, sources = spec.request, spec.sources
    is_model = bool(
        re.search(r"^def get_inputs\b", text := sources.texts[sources.entry], re.MULTILINE)
    )
    text = _problem_at(sources, spec.shape) if is_model else text
    variables = {k.removeprefix("variable."): v for k, v in run.params.items() if "variable." in k}
    code = render_code(
        "extracted.py",
        about={"run": run.run_id, "task": run.name}
        | {key: run.params[key] for key in ("device", "torch", "triton") if key in run.params},
        futures="".join(_FUTURE.findall(text)),
        text=_AS_A_PROGRAM.sub("if False:", _FUTURE.sub("", text)).strip(),
        beside={name: each for name, each in sources.texts.items() if name != sources.entry},
        is_model=is_model,
        spec=spec,
        torch_dtype=TORCH_NAMES[spec.dtype],
        device="cpu" if "cpu" in run.caveats else "cuda",
        rest_s=_REST_S if spec.reference_work.matrix_flops else 0,
        variables=variables | request.env.vars,
        logged=kept,
        rewritten=rewritten,
        neighbours_code=copied_code("standalone.neighbours"),
        measuring_code=_measuring_code(request.task, is_model),
    )
    said += [f"{each.name} is left out." for each in timed if each.name not in kept]
    if run.params["timer"] not in ("trace", "wall"):
        said.append(f"The file times as timer=trace does, and the run had {run.params['timer']}.")
    return code, said


def _measuring_code(task: TaskRequest, is_model: bool) -> str:
    """Returns the code that follows the task in the file: only the parts that this task needs."""
    is_needed = {
        "standalone.problem": is_model,
        "standalone.library": bool(task.library),
        "standalone.backward": task.backward,
        "kernels.cudnn_search": True,
        "standalone.measuring": True,
    }
    return copied_code(*(module for module in is_needed if is_needed[module]))


def _stands_alone(sources: Sources) -> bool:
    """Says whether it is a task file or a KernelBench problem.

    Other formats need a loader to make their inputs.
    """
    is_grader = re.search(r"^\s*GRADER_SHAPES\b", sources.texts[sources.entry], re.MULTILINE)
    return sources.entry.endswith(".py") and not is_grader


def _as_recorded(spec: Spec, observer: Observer) -> Spec:
    text = f"{as_operators(DEFAULT_POOL, spec, observer)}\n\nDTYPES = [{spec.dtype!r}]\n"
    request = dataclasses.replace(
        spec.request, task=dataclasses.replace(spec.request.task, library=None)
    )
    return dataclasses.replace(spec, request=request, sources=Sources("task.py", {"task.py": text}))


def _can_run(name: str, run: Run, is_recorded: bool) -> bool:
    """Says whether the file can run that implementation from the task's own code.

    A library call that the harness worked out is in no file.
    """
    is_named = name.partition(".")[0] == "library" and "library.call" not in run.tags
    return (is_named and not is_recorded) or name in ("eager", *_COMPILED)


def _rewritten(
    files: dict[str, bytes], timed: list[LoggedImplementation]
) -> dict[str, tuple[str, bool]]:
    """Returns each rewritten implementation's source, and whether it was compiled.

    Those whose set-up takes tensors are left out.
    """
    own = (each for each in timed if each.name.startswith("rewritten.") and each.name != GRAPHED)
    texts = {each: files.get(f"code/{each.name}.py", b"").decode() for each in own}
    return {
        each.name: (text, each.compile_s is not None)
        for each, text in texts.items()
        if _parameters_of_prepare(text) == ["device"]
    }


def _parameters_of_prepare(source: str) -> list[str] | None:
    """Returns the parameters of a rewritten source's set-up. None if it is missing or damaged."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return None
    for each in statements:
        if isinstance(each, ast.FunctionDef) and each.name == "prepare":
            return [node.arg for node in ast.walk(each.args) if isinstance(node, ast.arg)]
    return None


def _problem_at(sources: Sources, shape: dict[str, Any]) -> str:
    """Returns the text of a KernelBench problem with the run's sizes.

    The functions by which it would be recognised as such a problem get other names.
    """
    text = sources.texts[sources.entry]
    lines = text.split("\n")
    for statement in reversed(ast.parse(text).body):
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            names = [each for each in ast.walk(statement) if isinstance(each, ast.Name)]
            bound = [e.id for e in names if isinstance(e.ctx, ast.Store) and e.id in shape]
            sizes = [tuple(shape[n]) if isinstance(shape[n], list) else shape[n] for n in bound]
            end = statement.end_lineno
            lines[end:end] = [f"{name} = {size!r}" for name, size in zip(bound, sizes, strict=True)]
    return re.sub(r"\bget_((?:init_)?inputs)\b", r"problem_\1", "\n".join(lines))
