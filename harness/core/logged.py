"""The names under which a run is logged. Users' scripts rely on every one of them."""

import contextlib
import json
from typing import Any

from harness.core.ceilings import from_datasheet
from harness.core.datasheets import datasheets
from harness.core.explaining import why
from harness.core.kernels import busiest_unit, counter_metrics
from harness.core.limits import limits_of, moved_bytes
from harness.core.meaning import Logged
from harness.core.measurement import Measurement
from harness.core.regions import Region
from harness.core.request import Request, TaskRequest
from harness.core.results import CANDIDATE, Result, by_incumbent
from harness.core.roofline import floor_of, roofline_metrics
from harness.core.run import Run
from harness.core.settings import PACKAGE, VARIABLE, changed_in, field_of, values_of
from harness.core.spec import Spec
from harness.core.tiers import size_of, tier_of
from harness.core.verdict import Verdict
from harness.system.errors import BadInput


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def run_name(task: str, shape: dict[str, Any], dtype: str | None) -> str:
    dims = [f"{dim}={as_text(size)}" for dim, size in shape.items()]
    return " ".join(filter(None, [task, *dims, dtype]))


def task_title(run: Run) -> str:
    name, model = run.params.get("task", ""), run.params.get("task.model")
    phase, backward = run.params.get("task.phase", "prefill"), "task.backward" in run.params
    return TaskRequest(name, backward=backward, model=model, phase=phase).title


def request_params(request: Request) -> dict[str, str]:
    """All that is known of a run before its task is loaded."""
    changed, params = changed_in(request), {}
    for key, value in values_of(request).items():
        found = field_of(key)
        assert found
        logged = found.meaning.logged
        if logged is Logged.ALWAYS or (logged is Logged.IF_CHANGED and key in changed):
            params[found.param + key.removeprefix(found.key)] = value
    return {name: as_text(value) for name, value in params.items() if value is not None}


def request_tags(request: Request) -> dict[str, str]:
    return request.tags | ({"notes": request.notes} if request.notes else {})


def run_of(spec: Spec, measurement: Measurement, verdict: Verdict) -> Run:
    age_s = measurement.incumbent_age_s
    return Run(
        name=run_name(spec.request.task.title, spec.shape, spec.dtype),
        experiment=spec.request.experiment,
        params=params_of(spec, measurement),
        metrics=metrics_of(spec, verdict) | ({} if age_s is None else {"incumbent_age_s": age_s}),
        # A user's tag stands, should it have a name that the harness has since begun to log.
        tags=tags_of(spec, measurement, verdict) | request_tags(spec.request),
    )


def params_of(spec: Spec, measurement: Measurement) -> dict[str, str]:
    params = request_params(spec.request) | {"dtype": spec.dtype}
    params |= {f"shape.{dim}": as_text(size) for dim, size in spec.shape.items()}
    versions = measurement.platform.versions
    if measurement.trials:
        params |= {"device": measurement.platform.device.name, **versions}
        params["timer"] = measurement.timer or params["timer"]
    else:
        params |= {name: versions[name] for name in ("python", "torch")}
    packages, inherited = measurement.platform.packages, measurement.variables
    params |= {PACKAGE + name: version for name, version in packages.items()}
    params |= {
        VARIABLE + name: text
        for name, text in inherited.items()
        if name not in spec.request.env.vars and name.isidentifier()
    }
    if spec.region:
        params["region"] = spec.region.name
    if spec.sources.folder:
        params["task.sha256"] = spec.sources.sha256
    if spec.candidate:
        params["candidate.sha256"] = spec.candidate.sha256
    return params


def metrics_of(spec: Spec, verdict: Verdict) -> dict[str, float]:
    metrics = roofline_metrics(spec.work, verdict.floor, verdict.time_us)
    if verdict.time_us:
        metrics["recoverable_us"] = max(0.0, verdict.time_us - verdict.floor.reachable_us)
    if spec.work_as_written:
        metrics["flops_as_written"] = float(spec.work_as_written.flops)
    if verdict.torch_headroom:
        metrics["torch_headroom"] = verdict.torch_headroom
    if verdict.likely_us:
        metrics["likely_us"] = verdict.likely_us
    # Params are text, so only a metric can be an axis.
    for dim, size in spec.shape.items():
        if isinstance(size, int | float):
            metrics[f"shape.{dim}"] = float(size)
    for name, result in _named_results(verdict).items():
        figures = {
            "time_us": result.time_us,
            "busy_us": result.busy_us,
            "gap_us": result.gap_us or None,
            "bytes": moved_bytes(result, spec.work),
            "kernels": sum(kernel.launches for kernel in result.kernels) or None,
            "noise_pct": None if result.noise is None else 100 * result.noise,
            "compile_s": result.outcomes[0].compile_s,
            "error": result.error,
            "wrong_pct": result.fault.wrong_pct if result.fault else None,
            **_kernel_metrics(result),
        }
        metrics |= {
            f"{name}.{key}": float(value) for key, value in figures.items() if value is not None
        }
    return metrics | _score(spec, verdict) | _in_the_model(spec, metrics)


def _kernel_metrics(result: Result) -> dict[str, float | None]:
    """Returns the resources of its longest kernel, and the counters of its whole call."""
    metrics: dict[str, float | None] = {**counter_metrics(result.counters)}
    if result.resources:
        keys = "registers", "spill_bytes", "shared_bytes", "occupancy_pct", "waves"
        metrics |= {key: getattr(result.resources[0], key) for key in keys}
    if result.tensor_cores is not None:
        metrics["tensor_cores"] = float(result.tensor_cores)
    return metrics | ({"own_pct": result.own_pct} if result.name == CANDIDATE else {})


def _in_the_model(spec: Spec, metrics: dict[str, float]) -> dict[str, float]:
    if not spec.region:
        return {}
    calls, traced = spec.region.calls, spec.region.traced
    found = region_metrics(spec.region)
    if traced and traced.card in datasheets():
        with contextlib.suppress(BadInput):  # the datasheet lacks one of its precisions
            ceilings = from_datasheet(datasheets()[traced.card])
            found["trace_floor_us"] = calls * floor_of(spec.work, ceilings).us
    if "eager.time_us" in metrics:
        found["switch_us"] = calls * (metrics["eager.time_us"] - metrics["time_us"])
    if "time_us" in metrics:
        found["kernel_us"] = calls * metrics["recoverable_us"]
        found["to_gain_us"] = found["kernel_us"] + found.get("switch_us", 0)
    return found


def _score(spec: Spec, verdict: Verdict) -> dict[str, float]:
    metrics = {"gate.reference_us": verdict.gate_us} if verdict.gate_us else {}
    if not (verdict.candidate and (own_us := verdict.candidate.time_us)):
        return metrics
    rates = roofline_metrics(spec.work, verdict.floor, own_us)
    metrics |= {f"candidate.{k}": rates[k] for k in ("headroom", "tflops", "gbps") if k in rates}
    if best_us := verdict.time_us:
        metrics["candidate.speedup"] = best_us / own_us
        if (available_us := best_us - verdict.floor.us) > 0:
            metrics["candidate.recovered_pct"] = 100 * (best_us - own_us) / available_us
    return metrics


def tags_of(spec: Spec, measurement: Measurement, verdict: Verdict) -> dict[str, str]:
    of_trials = sum((trial.warnings for trial in measurement.trials), ())
    warnings = dict.fromkeys(spec.warnings + of_trials + measurement.warnings)
    recorded = (trial.every_pattern for trial in measurement.trials if trial.every_pattern)
    tags = {
        "status": verdict.status,
        "tier": verdict.tier,
        "torch_tier": tier_of(verdict.torch_headroom) if verdict.torch_headroom else None,
        "torch_best": verdict.torch_best.incumbent if verdict.torch_best else None,
        "likely_tier": tier_of(verdict.likely_us / verdict.floor.us) if verdict.likely_us else None,
        "untried": ",".join(measurement.patterns.untried + measurement.missing_libraries),
        "patterns": ",".join(spec.patterns or next(recorded, ())),
        "rewritten.patterns": ",".join(measurement.patterns.found),
        "env.built_on": measurement.platform.built_on,
        **(region_tags(spec.region) if spec.region else {}),
        "flaws": ",".join(measurement.flaws),
        "bound": verdict.floor.bound,
        "reachable.why": verdict.floor.why_unreachable,
        "size": size_of(verdict.floor.us),
        "best": verdict.best.incumbent if verdict.best else None,
        "gate": verdict.gate,
        "gate.origin": spec.gate_time.origin if spec.gate_time else None,
        "ceilings": measurement.ceilings.source,
        "calibration": measurement.ceilings.calibration,
        "source.sha256": spec.sources.sha256,
        "work": spec.work_source,
        "unit": spec.unit,
        "caveats": ",".join(verdict.caveats),
        "waste": "\n".join(each.text for each in verdict.waste),
        "warnings": "\n".join(warnings),
        # MLflow's charts average params that look like numbers, so they are grouped by this.
        "compiler": " ".join(
            f"{name}-{version}"
            for name, version in measurement.platform.versions.items()
            if name in ("torch", "triton") and measurement.trials
        ),
        "error": verdict.error,
    }
    is_floor_sure = "avoidable_work" not in verdict.caveats
    for name, result in _named_results(verdict).items():
        tags |= {f"{name}.status": result.status, f"{name}.reason": result.reason}
        processors = measurement.platform.device.processors
        limits = limits_of(result, spec.work, verdict.floor, measurement.ceilings, processors)
        tags[f"{name}.limits"] = ",".join(each.name for each in limits)
        tags[f"{name}.why"] = why(result, spec.work, verdict.floor, limits, is_floor_sure)
        tags[f"{name}.busiest"] = busiest_unit(result.counters)[0] if result.counters else None
        tags[f"{name}.where"] = result.fault.where if result.fault else None
        tags[f"{name}.fragile"] = "\n".join(result.fragile)
        tags[f"{name}.version"] = result.outcomes[0].version
        tags[f"{name}.untimed"] = result.outcomes[0].untimed
        if result is verdict.best:
            tags["why"] = tags[f"{name}.why"]
        if result.time_us and name == result.incumbent:
            tags |= {f"{name}.backend": result.backend, f"{name}.call": result.outcomes[0].call}
    tags |= {f"{name}.sha256": sources.sha256 for name, sources in spec.extra.items()}
    return {key: value for key, value in tags.items() if value}


def region_metrics(region: Region) -> dict[str, float]:
    """Returns what is known of a region before it is measured."""
    traced = {"trace_us": region.traced.time_us} if region.traced else {}
    return {"calls": float(region.calls)} | traced


def region_tags(region: Region) -> dict[str, str]:
    """Returns where it is, what a trace says of it and, if it is in only one of two cuts, which."""
    way = "split" if region.is_split else "whole"
    cut = {"cut.of": region.contest, "cut.way": way, "cut.regions": str(region.cut_regions)}
    tags = {"modules": region.modules, "region.phase": region.phase}
    tags["region.no_task"] = region.why_no_task
    if traced := region.traced:
        tags |= {"trace.operator": traced.operator, "trace.kind": traced.kind}
        tags["trace.made_up"] = ",".join(traced.made_up)
    return {key: text for key, text in tags.items() if text} | (cut if region.contest else {})


def _named_results(verdict: Verdict) -> dict[str, Result]:
    """Each incumbent, each backend of one that has several, and the candidate."""
    by_name = {each.name: each for each in verdict.every_result}
    incumbents = by_incumbent(verdict.results)
    return incumbents | {name: each for name, each in by_name.items() if name not in incumbents}
