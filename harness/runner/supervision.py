"""Gets one trial out of workers that may hang or die."""

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness.core.ceilings import Ceilings
from harness.core.events import (
    AssemblyFound,
    CandidateFailed,
    CodeGenerated,
    FlawsFound,
    GraphListed,
    LibrariesFound,
    OutcomeChanged,
    PatternsFound,
    TimerChosen,
    Warned,
    WasteFound,
)
from harness.core.jobs import JudgeCandidate, TimeExtra, TimeIncumbents
from harness.core.measurement import Libraries, Outcome, Patterns, Trial
from harness.core.request import EVERY_LIBRARY, Request
from harness.core.results import CANDIDATE
from harness.core.spec import Spec
from harness.runner.environments import Environment
from harness.runner.sharing import Seat
from harness.runner.standby import Standby
from harness.runner.workers import Ending, Report
from harness.system.locks import file_lock
from harness.system.observer import Observer

# What a worker calls an implementation that it has not finished with.
_UNDECIDED = ("checking", "checked")
_NO_NAME = re.compile(r"[^\w.]|\.(?!ptx$|sass$)", re.ASCII)


def incumbents_trial(
    environment: Environment,
    spec: Spec,
    kind: str,
    ceilings: Ceilings,
    variables: dict[str, str],
    observer: Observer,
    seat: Seat | None = None,
    claims: str | None = None,
) -> tuple[Trial, dict[str, str]]:
    """Returns the trial, and by file name what its workers printed and compiled.

    An implementation that hangs or kills its worker is marked, and a new worker goes on without it.
    """
    outcomes: dict[str, Outcome] = {}
    files = {"worker.log": ""}
    while True:
        settled = tuple(name for name, each in outcomes.items() if each.status not in _UNDECIDED)
        job = TimeIncumbents(spec, ceilings, settled, claims, device=kind)
        report = environment.run(job, observer, spec.request.timeout_s, variables, seat)
        files["worker.log"] += report.output
        files |= {f"code/{event.name}.py": event.code for event in report.every(CodeGenerated)}
        for listed in report.every(GraphListed):
            files["graph.txt"] = listed.text
        for outcome in (event.outcome for event in report.every(OutcomeChanged)):
            # A later worker's compile comes from the cache, so the first one's time stands.
            compile_s = outcomes.get(outcome.name, outcome).compile_s or outcome.compile_s
            outcomes[outcome.name] = dataclasses.replace(outcome, compile_s=compile_s)
        failure = report.failure
        if failure is None:
            break
        if not failure.name:
            reached = {name.partition(".")[0] for name in outcomes}
            asked = [name for name in spec.request.incumbent.names if name != EVERY_LIBRARY]
            unreached = [name for name in asked or [EVERY_LIBRARY] if name not in reached]
            for name in [*outcomes, *unreached]:
                _mark(outcomes, name, failure)
            break
        _mark(outcomes, failure.name, failure)
    return _trial_of(outcomes.values(), report), {
        name: text for name, text in files.items() if text
    }


def _mark(outcomes: dict[str, Outcome], name: str, failure: Ending) -> None:
    known = outcomes.get(name, Outcome(name, "checking"))
    if known.status in _UNDECIDED:
        reason = f"{failure.reason} (while {failure.doing})"
        outcomes[name] = dataclasses.replace(known, status=failure.status, reason=reason)


def kernel_caches(caches: dict[str, str]) -> dict[str, str]:
    """Returns the variables for the compile caches of a user's kernel.

    A user's kernel can write to its compile caches, so they are not those of the incumbents.
    """
    own = {name: f"{folder}-candidates" for name, folder in caches.items()}
    return own | {"TORCH_EXTENSIONS_DIR": f"{caches['TRITON_CACHE_DIR']}-extensions"}


def kernel_trial(
    environment: Environment,
    spec: Spec,
    name: str,
    kind: str,
    caches: dict[str, str],
    observer: Observer,
    flaws: dict[str, str] | None = None,
    seat: Seat | None = None,
    standby: Standby | None = None,
) -> tuple[Trial, dict[str, str]]:
    """Returns the trial of a library, an extra incumbent or the candidate, and its files."""
    variables = variables_of_kernel(environment, spec, name, caches)
    builds = Path(variables["TORCH_EXTENSIONS_DIR"])
    job = (
        JudgeCandidate(spec, flaws, device=kind)
        if name == CANDIDATE
        else TimeExtra(spec, name, device=kind)
    )
    is_users = name == CANDIDATE or name in spec.request.incumbent.extra
    with _sole_builder(builds) if is_users else contextlib.nullcontext():
        ready = standby.take(environment, spec) if standby else None
        report = environment.run(job, observer, spec.request.timeout_s, variables, seat, ready)
    outcome = next((e.outcome for e in reversed(report.every(OutcomeChanged))), Outcome(name, ""))
    if failure := report.failure:
        reason = f"{failure.reason} (while {failure.doing})"
        outcome = Outcome(name, failure.status, reason, version=outcome.version)
    log = report.output + "".join(event.traceback for event in report.every(CandidateFailed))
    file = "candidate.log" if name == CANDIDATE else f"incumbents/{name}.log"
    files = {f"code/{event.name}.py": event.code for event in report.every(CodeGenerated)}
    for found in report.every(AssemblyFound):
        files |= {f"code/candidate/{_NO_NAME.sub('_', k)}": v for k, v in found.files.items()}
    return _trial_of([outcome], report), files | ({file: log} if log else {})


def variables_of_kernel(
    environment: Environment, spec: Spec, name: str, caches: dict[str, str]
) -> dict[str, str]:
    """Returns the variables of a kernel's own process, with a folder for its extensions."""
    sources = spec.candidate if name == CANDIDATE else spec.extra.get(name)
    builds = Path(caches["TORCH_EXTENSIONS_DIR"], sources.sha256[:32] if sources else "installed")
    return (
        caches | {"TORCH_EXTENSIONS_DIR": str(builds)} | kernel_variables(environment, spec.request)
    )


def kernel_variables(environment: Environment, request: Request) -> dict[str, str]:
    """Returns a PATH that includes the interpreters' own programs.

    Torch looks for ninja on the path, and an environment need not have been activated.
    """
    programs = [str(Path(python).parent) for python in (environment.python, sys.executable)]
    path = request.env.vars.get("PATH", os.environ.get("PATH", os.defpath))
    return {"PATH": os.pathsep.join([path, *programs])}


@contextlib.contextmanager
def _sole_builder(builds: Path) -> Iterator[None]:
    with file_lock(builds.with_suffix(".lock")):
        # A build that was killed leaves torch's own lock, on which the next would wait for ever.
        for stale in builds.glob("*/lock"):
            stale.unlink()
        yield


def _trial_of(outcomes: Iterable[Outcome], report: Report) -> Trial:
    timer = next((event.name for event in report.every(TimerChosen)), None)
    warnings = tuple(event.text for event in report.every(Warned))
    patterns = next((event.patterns for event in report.every(PatternsFound)), Patterns())
    libraries = next((event.libraries for event in report.every(LibrariesFound)), Libraries())
    kinds = next((event.patterns for event in report.every(GraphListed)), ())
    waste = next((event.waste for event in report.every(WasteFound)), None)
    flaws = next((event.flaws for event in report.every(FlawsFound)), None)
    return Trial(tuple(outcomes), timer, warnings, patterns, libraries, kinds, waste, flaws)
