"""Turns what was measured, or why it could not be, into a journal entry."""

import dataclasses
import platform
import time
from collections.abc import Mapping

from harness.analysis.compare.intervals import speedup_of
from harness.core.codec import to_json
from harness.core.logged import (
    region_metrics,
    region_tags,
    request_params,
    request_tags,
    run_name,
    run_of,
)
from harness.core.measurement import Measurement
from harness.core.point import Point
from harness.core.regions import Region
from harness.core.request import Request
from harness.core.run import DESCRIPTION, Run
from harness.core.spec import Spec
from harness.core.verdict import Verdict, verdict_of
from harness.report.description import description_of
from harness.report.kernels import kernel_table, kernel_trace
from harness.report.plots.roofline import roofline_svg
from harness.system.files import absolute
from harness.system.provenance import VERSION, harness_tags
from harness.system.secrets import without_secrets, without_tokens
from harness.tracking.journal import Entry, new_id

_OF_A_SUBMISSION = ("candidate.path", "gate", "gate.step", "gate.table", "gate.reference_us")


def now_ms() -> int:
    """Returns the time, which is never the same twice, since runs are ordered by it."""
    time.sleep(0.001)
    return time.time_ns() // 10**6


def measured_entry(
    point: Point,
    spec: Spec,
    measurement: Measurement,
    made: Mapping[str, str | bytes],
    started_ms: int,
) -> Entry:
    """Returns the run and the artifacts of a measurement.

    `made` holds what the workers printed and compiled.
    """
    verdict = verdict_of(spec, measurement)
    figures = run_of(spec, measurement, verdict)
    run = dataclasses.replace(
        figures,
        run_id=new_id(),
        started_ms=started_ms,
        ended_ms=now_ms(),
        metrics=figures.metrics | _speedup_interval(verdict, measurement),
        tags={key: without_tokens(text) for key, text in figures.tags.items()}
        | harness_tags()
        | point.tags,
    )
    texts = {
        **_spec_files(spec),
        "measurement.json": to_json(measurement),
        "environment.json": _environment(measurement),
        "kernels.csv": kernel_table(verdict.every_result),
        "trace.json": kernel_trace(verdict.every_result),
        "roofline.svg": roofline_svg(run),
        **made,
    }
    return Entry(described(run, can_replay=True), encoded(texts))


def described(run: Run, can_replay: bool) -> Run:
    return dataclasses.replace(run, tags=run.tags | {DESCRIPTION: description_of(run, can_replay)})


def with_description(entry: Entry) -> Entry:
    """Returns the entry with a description, which the first release did not write."""
    if DESCRIPTION in entry.run.tags:
        return entry
    can_replay = "spec.json" in entry.files or "plan.json" in entry.files
    return Entry(described(entry.run, can_replay), entry.files)


def _speedup_interval(verdict: Verdict, measurement: Measurement) -> dict[str, float]:
    if not (verdict.best and verdict.candidate and verdict.candidate.time_us):
        return {}
    ratio = speedup_of(verdict.candidate, verdict.best, measurement, measurement)
    return {"candidate.speedup_low": ratio.low, "candidate.speedup_high": ratio.high}


def seen_entry(point: Point, request: Request, region: Region) -> Entry:
    """Returns the run of a region that is no task, with the time that was seen where it ran."""
    metrics, tags = region_metrics(region), {"status": "not_applicable"}
    if region.own_us:
        metrics |= dict.fromkeys(["time_us", "eager.time_us"], region.own_us)
        tags = {"status": "ok", "best": "eager", "eager.status": "ok"}
    run = Run(
        run_id=new_id(),
        name=request.task.title,
        experiment=request.experiment,
        started_ms=now_ms(),
        ended_ms=now_ms(),
        params=request_params(request) | {"region": region.name},
        metrics=metrics,
        tags=request_tags(request) | tags | region_tags(region) | harness_tags() | point.tags,
    )
    return Entry(described(run, can_replay=False))


def failed_entry(point: Point, error: str, started_ms: int, spec: Spec | None = None) -> Entry:
    request = point.request
    if request:
        task = spec or request.task
        name, params = run_name(request.task.title, task.shape, task.dtype), request_params(request)
    else:
        name, params = without_secrets(" ".join(map("=".join, point.settings.items())))[:200], {}
        # A grade must know whose submission this was.
        params = {key: point.settings[key] for key in _OF_A_SUBMISSION if key in point.settings}
        if "candidate.path" in params:
            params["candidate.path"] = str(absolute(params["candidate.path"]))
    tags = {"status": "failed", "error": without_secrets(error)[:4000], **harness_tags()}
    metrics = {}
    if region := point.stored and point.stored.region:
        params["region"], tags = region.name, tags | region_tags(region)
        metrics = region_metrics(region)
    if spec:
        tags["source.sha256"] = spec.sources.sha256
    run = Run(
        run_id=new_id(),
        name=name or "refused",
        experiment=(request or Request()).experiment,
        started_ms=started_ms,
        ended_ms=now_ms(),
        params=params,
        metrics=metrics,
        tags=(request_tags(request) if request else {}) | tags | point.tags,
    )
    return Entry(described(run, bool(spec)), encoded(_spec_files(spec) if spec else {}))


def _spec_files(spec: Spec) -> dict[str, str]:
    sources = {f"sources/{name}": text for name, text in spec.sources.texts.items()}
    if spec.candidate:
        sources |= {f"candidate/{name}": text for name, text in spec.candidate.texts.items()}
    for name, own in spec.extra.items():
        sources |= {f"incumbents/{name}/{file}": text for file, text in own.texts.items()}
    return {"spec.json": to_json(spec), **sources}


def _environment(measurement: Measurement) -> str:
    return to_json(
        {
            "harness": VERSION,
            "system": platform.platform(),
            "device": measurement.platform.device,
            "versions": measurement.platform.versions,
            "variables": measurement.variables,
        }
    )


def encoded(files: Mapping[str, str | bytes]) -> dict[str, bytes]:
    return {
        name: each.encode(errors="backslashreplace") if isinstance(each, str) else each
        for name, each in files.items()
        if each
    }
