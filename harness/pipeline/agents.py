"""What the tools of `harness mcp` do. Each returns a reply of JSON values."""

import dataclasses
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness.core.events import TaskShown
from harness.core.jobs import ShowTask
from harness.core.logged_run import LoggedRun
from harness.core.request import split_function
from harness.core.run import Run
from harness.core.spec import Spec
from harness.pipeline.best_kernels import right_candidates
from harness.pipeline.judge import Judge, Judgement
from harness.pipeline.kernel_forms import file_with_source
from harness.pipeline.run import Pipeline
from harness.runner.device_lock import holding_device
from harness.runner.pools import DEFAULT_POOL
from harness.system.errors import BadInput
from harness.system.files import read_text
from harness.system.text import shortened

Reply = dict[str, Any]
Shapes = list[dict[str, Any]] | None
Open = Callable[[Sequence[str], Shapes], Judge]

_MOST_JUDGES = 4
# A verdict is sent twice, as data and as text, and both must fit in 2 kB.
_MOST_VERDICT_BYTES = 900
_MOST_SOURCE = 20_000
_KERNEL_FIGURES = (
    *("time_us", "registers", "spill_bytes", "shared_bytes", "occupancy_pct", "waves"),
    *("tensor_cores", "own_pct", "dram_bytes", "sector_pct", "bank_conflicts", "busiest_pct"),
)


class Tools:
    """Keeps a judge open for each of the latest tasks. Only one thread at a time may use it."""

    def __init__(self, pipeline: Pipeline, open_judge: Open) -> None:
        self._pipeline, self._open = pipeline, open_judge
        self._judges: dict[str, Judge] = {}

    def describe_task(self, overrides: Sequence[str], shapes: Shapes) -> Reply:
        judge = self._judge(overrides, shapes)
        shown = [self._shown(spec) for spec in judge.specs]
        rows = [
            _without_blanks(
                shape=spec.shape,
                signature=each.signature,
                floor_us=_rounded(run.floor_us),
                reachable_us=_rounded(run.metrics.get("reachable_us")),
                time_to_beat_us=_rounded(run.time_us),
                best=run.tags.get("best"),
                tier=run.tier,
                why=run.tags.get("why") or run.tags.get("error"),
                caveats=list(run.caveats),
            )
            for spec, each, run in zip(judge.specs, shown, judge.baselines, strict=True)
        ]
        first = judge.baselines[0]
        return {
            "task": judge.specs[0].request.task.title,
            "device": first.params.get("device"),
            "reference": shortened(shown[0].reference, _MOST_SOURCE),
            "signature": shown[0].signature,
            "shapes": rows,
        }

    def judge_kernel(self, overrides: Sequence[str], shapes: Shapes, source: str) -> Reply:
        judge = self._judge(overrides, shapes)
        return _fitted(_verdict(judge.judge(_file_of(source))))

    def profile_kernel(self, overrides: Sequence[str], shapes: Shapes, source: str) -> Reply:
        judge = self._judge(overrides, shapes)
        check = dataclasses.replace(judge.specs[0].request.check, hard=False)
        result = judge.judge(_file_of(source), counters=True, check=check)
        verdict = _verdict(result)
        for row, run in zip(verdict["runs"], map(LoggedRun.of, result.runs), strict=True):
            figures = {
                key: _rounded(run.metrics.get(f"candidate.{key}")) for key in _KERNEL_FIGURES
            }
            row["limits"] = list(run.implementation("candidate").limits)
            row |= _without_blanks(why=run.candidate.why, warnings=list(run.warnings), **figures)
        return verdict

    def best_kernel(self, overrides: Sequence[str], shapes: Shapes) -> Reply:
        judge, records = self._judge(overrides, shapes), self._pipeline.records
        for each in self._judges.values():
            each.wait_for_uploads()
        by_kernel: dict[str, dict[int, Run]] = defaultdict(dict)
        for index, baseline in enumerate(judge.baselines):
            for run in sorted(right_candidates(records, baseline), key=_own_us, reverse=True):
                if not run.tags.get("candidate.fragile"):
                    by_kernel[_kernel_of(run)][index] = run
        whole = [
            list(each.values()) for each in by_kernel.values() if len(each) == len(judge.specs)
        ]
        if not whole:
            return {"found": False, "reason": "No stored kernel is right at every shape yet."}
        runs = min(whole, key=lambda each: statistics.geometric_mean(map(_own_us, each)))
        spec = records.spec(runs[0])
        texts = dict(spec.candidate.texts) if spec and spec.candidate else {}
        settings = {k: v for k, v in runs[0].params.items() if k.startswith("candidate.")}
        return {
            "found": True,
            "source": texts.pop(spec.candidate.entry, None) if spec and spec.candidate else None,
            "other_files": texts,
            "settings": settings,
            "runs": list(map(_row, runs)),
        }

    def close(self) -> None:
        while self._judges:
            self._judges.popitem()[1].close()

    def _judge(self, overrides: Sequence[str], shapes: Shapes) -> Judge:
        key = json.dumps([overrides, shapes], sort_keys=True)
        if (judge := self._judges.pop(key, None)) and not all(map(_is_current, judge.specs)):
            judge.close()
            judge = None
        self._judges[key] = judge or self._open(["check.hard=true", *overrides], shapes)
        if len(self._judges) > _MOST_JUDGES:
            self._judges.pop(next(iter(self._judges))).close()
        return self._judges[key]

    def _shown(self, spec: Spec) -> TaskShown:
        request, observer = spec.request, self._pipeline.observer
        environment = DEFAULT_POOL.environment_for(request.env, observer)
        device = DEFAULT_POOL.platform_for(request.env, request.hardware, observer).device
        with holding_device(device, observer) as used:
            used.append(environment)
            job = ShowTask(spec, device=device.kind)
            return environment.run(job, observer, request.timeout_s).one(TaskShown)


def _file_of(source: str) -> str:
    if not source.strip():
        raise BadInput("source is empty. Give a Python file that defines run, or a CUDA file.")
    return file_with_source(source)


def _is_current(spec: Spec) -> bool:
    """Says whether the task's files are as they were when it was described."""
    folder, texts = spec.sources.folder, spec.sources.texts
    files = {Path(folder, name): text for name, text in texts.items()} if folder else {}
    return all(not file.exists() or read_text(file) == text for file, text in files.items())


def _verdict(result: Judgement) -> Reply:
    doubts = {name for run in result.runs for name in run.caveats if "candidate" in name}
    return {
        "passed": result.passed,
        "reason": result.reason,
        "speedup": _rounded(result.speedup),
        "runs": list(map(_row, result.runs)),
        **_without_blanks(caveats=sorted(doubts)),
    }


def _row(run: Run) -> Reply:
    return _without_blanks(
        run_id=run.run_id,
        time_us=_rounded(run.metrics.get("candidate.time_us")),
        speedup=_rounded(run.speedup),
        headroom=_rounded(run.metrics.get("candidate.headroom")),
    )


def _fitted(verdict: Reply) -> Reply:
    """Shortens a verdict: first to its last runs, and then its reason."""
    while len(json.dumps(verdict)) > _MOST_VERDICT_BYTES:
        if len(verdict["runs"]) > 1:
            verdict["runs"].pop(0)
            verdict["runs_left_out"] = verdict.get("runs_left_out", 0) + 1
        else:
            verdict["reason"] = shortened(verdict["reason"], len(verdict["reason"]) - 20)
    return verdict


def _own_us(run: Run) -> float:
    return run.metrics["candidate.time_us"]


def _kernel_of(run: Run) -> str:
    """Returns what tells one kernel from another: its code, its function and its settings."""
    function = split_function(run.params.get("candidate.path", ""))[1]
    own = {k: v for k, v in run.params.items() if k.startswith("candidate.") and "path" not in k}
    return json.dumps([function, own], sort_keys=True)


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def _without_blanks(**fields: Any) -> Reply:
    return {key: value for key, value in fields.items() if value not in (None, "", [])}
