"""Turns a stored run back into a point, in the environment that it was measured in."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config.overrides import extra_names
from harness.config.points import overridden
from harness.core.measurement import Measurement
from harness.core.point import Point
from harness.core.request import Env, Request
from harness.core.run import Run
from harness.core.settings import PACKAGE
from harness.pipeline.expand import renewed
from harness.pipeline.trust import require_harmless
from harness.runner.pools import DEFAULT_POOL, is_projected
from harness.runner.versions import public, satisfies
from harness.system.errors import BadInput
from harness.system.observer import Observer
from harness.tracking.records import Records

_CHOOSING_VERSIONS = {
    "env",
    *(
        f"env.{key}"
        for key in ("python", "torch", "triton", "packages", "index_url", "constraints", "renew")
    ),
}


class CannotRestore(BadInput):
    """The run is sound, but this machine cannot offer what it was measured with."""


@dataclass(frozen=True)
class Replay:
    overrides: Sequence[str] = ()
    config_dir: Path | None = None
    trust: bool = False
    # The compiler under test changes while its version does not.
    bisect: bool = False


def replay_point(records: Records, run: Run, replay: Replay, observer: Observer) -> Point:
    spec = records.spec(run)
    if spec is None:
        cause = run.tags.get("error", "its artifacts are gone")
        raise CannotRestore(f"run {run.run_id} has no Spec to replay ({cause}). Start a new run.")
    if not (replay.trust or records.journal.is_own(run.journal_id)):
        require_harmless(run.run_id, spec)
    task = dataclasses.replace(spec.request.task, shape=spec.shape, dtype=spec.dtype)
    # Tags and notes were about that run, such as the commit that it measured.
    own: dict[str, Any] = {"experiment": run.experiment, "tags": {}, "notes": None}
    stored = dataclasses.replace(spec.request, task=task, **own)
    request, typed = overridden(stored, replay.overrides, replay.config_dir)
    env = _without_outdated(request.env, typed, replay.bisect, observer)
    if "env.constraints" not in typed and (replay.bisect or typed & _CHOOSING_VERSIONS):
        env = dataclasses.replace(env, constraints=())
    request = dataclasses.replace(request, env=env)
    [fresh] = renewed([Point(request=request)], observer)
    assert fresh.request
    request = fresh.request
    if not (replay.bisect or typed & _CHOOSING_VERSIONS):
        request = dataclasses.replace(request, env=_as_resolved(request, run, observer))
    if replay.bisect and "cache" not in typed:
        request = dataclasses.replace(request, cache="cold")
    if "hardware" not in typed:
        request = _on_same_device(request, run, records.measurement(run), observer)
    if not replay.bisect:
        request = dataclasses.replace(request, env=_with_versions(request, run, typed, observer))
    tags = {"replay_of": run.journal_id}
    if typed & {"candidate", "candidate.path"}:
        spec = dataclasses.replace(spec, candidate=None)
    kept = spec.extra.keys() & request.incumbent.extra.keys() - set(extra_names(replay.overrides))
    kept = {n for n in kept if request.incumbent.extra[n] == spec.request.incumbent.extra[n]}
    spec = dataclasses.replace(spec, extra={name: spec.extra[name] for name in kept})
    return Point(request=request, stored=spec, tags=tags)


def _as_resolved(request: Request, run: Run, observer: Observer) -> Env:
    """Holds each package to the version that the run had, where it would now get another."""
    had = {k.removeprefix(PACKAGE): v for k, v in run.params.items() if k.startswith(PACKAGE)}
    if not had:
        return request.env
    held = dataclasses.replace(request.env, constraints=tuple(map("==".join, sorted(had.items()))))
    try:
        if DEFAULT_POOL.platform_for(request.env, request.hardware, observer).packages == had:
            return request.env
        DEFAULT_POOL.environment_for(held, observer)
    except BadInput as error:
        raise CannotRestore(
            f"cannot restore the packages of run {run.run_id}: {error}\n"
            "env.renew=true takes the newest that fit."
        ) from error
    return held


def _without_outdated(env: Env, typed: set[str], bisect: bool, observer: Observer) -> Env:
    """Drops the stored versions and interpreter that no longer apply.

    A new torch or interpreter replaces the stored ones, and brings its own Triton.
    """
    if bisect or typed & {"env.torch", "env.python"}:
        env = dataclasses.replace(
            env,
            torch=env.torch if "env.torch" in typed else None,
            triton=env.triton if "env.triton" in typed else None,
        )
    if env.python and "env.python" not in typed:
        if "env.torch" in typed:
            return dataclasses.replace(env, python=None)
        if not os.access(env.python, os.X_OK):
            if bisect:
                raise CannotRestore(f"{env.python} is gone. Name the one to test in env.python.")
            observer.warn(f"{env.python} is gone, so its torch and Triton are installed afresh.")
            return dataclasses.replace(env, python=None)
    return env


def _on_same_device(
    request: Request, run: Run, measurement: Measurement | None, observer: Observer
) -> Request:
    """Returns the request for the kind of device that the run had, or raises CannotRestore.

    It is asked before anything is installed. Another GPU is allowed: the comparison points it out.
    """
    if measurement is None or not measurement.trials:
        return request
    then = measurement.platform.device
    now = DEFAULT_POOL.platform_for(Env(python=request.env.python), request.hardware, observer)
    if then.kind == "cpu" and now.device.kind != "cpu" and request.hardware.name == "auto":
        hardware = dataclasses.replace(request.hardware, name="cpu")
        return dataclasses.replace(request, hardware=hardware)
    if then.kind != now.device.kind or is_projected(request.hardware, now):
        raise CannotRestore(
            f"run {run.run_id} was measured on {then.name}, and this machine has "
            f"{now.device.name}. Replay it there, or add hardware=auto to measure it here."
        )
    return request


def _with_versions(request: Request, run: Run, typed: set[str], observer: Observer) -> Env:
    """Pins the run's torch and Triton, where the interpreter at hand has others."""
    env = request.env
    if (
        typed & {"env.torch", "env.python", "env.packages", "env.renew"}
        or run.status == "projected"
    ):
        return env
    wanted = {
        name: public(run.params[name])
        for name in ("torch", "triton")
        if name in run.params and f"env.{name}" not in typed
    }
    try:
        seen = DEFAULT_POOL.platform_for(env, request.hardware, observer).versions
        if all(satisfies(seen.get(name), version) for name, version in wanted.items()):
            return env
        keeps_torch = "torch" not in wanted or satisfies(seen["torch"], wanted["torch"])
        env = dataclasses.replace(
            env,
            python=env.python if keeps_torch else None,
            torch=wanted.get("torch", env.torch),
            triton=wanted.get("triton", env.triton),
        )
        DEFAULT_POOL.environment_for(env, observer)
    except BadInput as error:
        raise CannotRestore(
            f"cannot restore the environment of run {run.run_id}: {error}\nName an interpreter "
            "that has it with env.python=PATH, or use the installed torch with env.torch=null."
        ) from error
    return env
