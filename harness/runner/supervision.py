"""Gets one trial out of as many workers as it takes."""

import dataclasses

from harness.core.codec import decode
from harness.core.measurement import Outcome, Trial
from harness.core.spec import Spec
from harness.runner.environments import Environment
from harness.runner.workers import Ending
from harness.system.observer import Observer

# What a worker calls an implementation that it has not finished with.
_UNDECIDED = ("checking", "checked")


def run_trial(
    environment: Environment,
    spec: Spec,
    kind: str,
    floor_us: float,
    variables: dict[str, str],
    observer: Observer,
) -> tuple[Trial, dict[str, str]]:
    """The trial, and by file name what its workers printed and compiled.

    An implementation that hangs or kills its worker is marked, and a new worker goes on without it.
    """
    outcomes: dict[str, Outcome] = {}
    files = {"worker.log": ""}
    while True:
        settled = [name for name, each in outcomes.items() if each.status not in _UNDECIDED]
        job = {
            "spec": spec,
            "cache": str(environment.cache),
            "kind": kind,
            "settled": settled,
            "floor_us": floor_us,
        }
        report = environment.run("measure", job, observer, spec.request.timeout_s, variables)
        files["worker.log"] += report.output
        files |= {f"code/{name}.py": text for name, text in report.events["code"]}
        for outcome in (decode(Outcome, event) for event in report.events["outcome"]):
            # A later worker's compile comes from the cache, so the first one's time stands.
            compile_s = outcomes.get(outcome.name, outcome).compile_s or outcome.compile_s
            outcomes[outcome.name] = dataclasses.replace(outcome, compile_s=compile_s)
        failure = report.failure
        if failure is None:
            break
        if not failure.name:
            reached = {name.partition(".")[0] for name in outcomes}
            unreached = [name for name in spec.request.incumbent.names if name not in reached]
            for name in [*outcomes, *unreached]:
                _mark(outcomes, name, failure)
            break
        _mark(outcomes, failure.name, failure)
    timer = next(iter(report.events["timer"]), None)
    trial = Trial(tuple(outcomes.values()), timer, tuple(report.events["warning"]))
    return trial, {name: text for name, text in files.items() if text}


def _mark(outcomes: dict[str, Outcome], name: str, failure: Ending) -> None:
    known = outcomes.get(name, Outcome(name, "checking"))
    if known.status in _UNDECIDED:
        reason = f"{failure.reason} (while {failure.doing})"
        outcomes[name] = dataclasses.replace(known, status=failure.status, reason=reason)
