"""Notes which code a kernel from an installed package was, since that code is not stored."""

from harness.engine.kernels.candidates._forms import installed_version
from harness.engine.trials.log import TrialLog


def report_version(log: TrialLog, name: str, reference: str) -> str | None:
    version = installed_version(reference)
    log.report(name, version=version)
    if not version:
        log.warn(f"{name} has no version and is not stored, so a replay may run other code.")
    return version
