"""Writes a stored run as one file, which is a task file and measures itself with torch alone."""

import ast
import re
from typing import Any

from harness.core.dtypes import TORCH_NAMES
from harness.core.implementations import implementations_in
from harness.core.run import Run
from harness.core.spec import Sources, Spec
from harness.report.templates import render_code
from harness.system.errors import BadInput
from harness.tracking.records import Records

_COMPILED = ("compile", "max_autotune", "max_autotune_graphs", "autocast")
_FUTURE = re.compile(r"^from __future__ import .*\n", re.MULTILINE)
_AS_A_PROGRAM = re.compile(r"^if __name__ == .__main__.:", re.MULTILINE)


def extracted(records: Records, run: Run) -> tuple[str, list[str]]:
    """The file's text, and what it leaves out."""
    if run.is_summary:
        raise BadInput(f"{run.run_id} is a sweep. `harness show {run.run_id[:8]}` lists its runs.")
    spec = records.spec(run)
    if spec and spec.region and not run.time_us:
        return spec.sources.texts[spec.sources.entry], [
            "it has no time, so this is the task alone."
        ]
    if spec is None or not run.time_us:
        raise BadInput(f"run {run.run_id} has no timed incumbent and stored task to extract.")
    times = {each.name: each.time_us for each in implementations_in(run) if each.time_us}
    kept = {name: us for name, us in times.items() if _can_run(name, run)}
    if not kept:
        raise BadInput(f"none of {', '.join(times)} can be written out. Replay it with eager too.")
    text, is_model = _task_text(spec)
    request, sources = spec.request, spec.sources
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
        on_cpu="cpu" in run.caveats,
        variables=variables | request.env.vars,
        logged={name: round(us, 2) for name, us in kept.items()},
    )
    said = [f"{name} is left out." for name in times if name not in kept]
    if run.params["timer"] not in ("trace", "wall"):
        said.append(f"The file times as timer=trace does, and the run had {run.params['timer']}.")
    return code, said


def _can_run(name: str, run: Run) -> bool:
    """A library call that the harness worked out is in no file."""
    is_named = name.partition(".")[0] == "library" and "library.call" not in run.tags
    return is_named or name in ("eager", *_COMPILED)


def _task_text(spec: Spec) -> tuple[str, bool]:
    """And whether it is a KernelBench problem."""
    sources = spec.sources
    text = sources.texts[sources.entry]
    if sources.entry.endswith(".py") and not re.search(r"^GRADER_SHAPES\b", text, re.MULTILINE):
        if re.search(r"^def get_inputs\b", text, re.MULTILINE):
            return _problem_at(sources, spec.shape), True
        return text, False
    raise BadInput(
        "only task files, expressions and KernelBench problems can be extracted. "
        "`harness export` takes a run of any format."
    )


def _problem_at(sources: Sources, shape: dict[str, Any]) -> str:
    """With the run's sizes, and other names for the functions by which it would be recognised."""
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
