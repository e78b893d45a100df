"""Gets one trial of a candidate."""

import os
import sys
from pathlib import Path

from harness.core.codec import decode
from harness.core.measurement import Outcome, Trial
from harness.core.results import CANDIDATE
from harness.core.spec import Spec
from harness.runner.environments import Environment
from harness.system.locks import file_lock
from harness.system.observer import Observer


def candidate_caches(caches: dict[str, str]) -> dict[str, str]:
    """A candidate can write to its compile caches, so they are not those of the incumbents."""
    own = {name: f"{folder}-candidates" for name, folder in caches.items()}
    return own | {"TORCH_EXTENSIONS_DIR": f"{caches['TRITON_CACHE_DIR']}-extensions"}


def judge(
    environment: Environment, spec: Spec, kind: str, caches: dict[str, str], observer: Observer
) -> tuple[Trial, dict[str, str]]:
    """The trial, and by file name what was printed."""
    assert spec.candidate
    builds = Path(caches["TORCH_EXTENSIONS_DIR"], spec.candidate.sha256[:32])
    variables = caches | {"TORCH_EXTENSIONS_DIR": str(builds)}
    # Torch looks for ninja on the path, and an environment need not have been activated.
    programs = [str(Path(python).parent) for python in (environment.python, sys.executable)]
    path = spec.request.env.vars.get("PATH", os.environ.get("PATH", os.defpath))
    variables["PATH"] = os.pathsep.join([path, *programs])
    job = {"spec": spec, "cache": str(environment.cache), "kind": kind}
    with file_lock(builds.with_suffix(".lock")):
        # A build that was killed leaves torch's own lock, on which the next would wait for ever.
        for stale in builds.glob("*/lock"):
            stale.unlink()
        report = environment.run("judge", job, observer, spec.request.timeout_s, variables)
    if failure := report.failure:
        outcome = Outcome(CANDIDATE, failure.status, f"{failure.reason} (while {failure.doing})")
    else:
        outcome = decode(Outcome, report.events["outcome"][0])
    timer = next(iter(report.events["timer"]), None)
    trial = Trial((outcome,), timer, tuple(report.events["warning"]))
    log = report.output + "".join(report.events["detail"])
    return trial, {"candidate.log": log} if log else {}
