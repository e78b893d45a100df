"""Has workers size many tasks, and starts another wherever one ends early."""

from collections.abc import Iterator
from dataclasses import dataclass

from harness.core.ceilings import Ceilings
from harness.core.codec import decode
from harness.core.growth import Growth
from harness.core.request import Request
from harness.core.spec import Spec
from harness.runner.environments import Environment
from harness.runner.workers import WorkerError
from harness.system.observer import Observer


@dataclass(frozen=True)
class Sizing:
    spec: Spec | None = None
    growth: Growth | None = None
    error: str = ""
    kind: str = ""  # the error's type
    applies: bool = True  # False for a sound task that has no floor


def size_all(
    environment: Environment, requests: dict[str, Request], ceilings: Ceilings, observer: Observer
) -> Iterator[tuple[str, Sizing]]:
    left = dict(requests)
    while left:
        job = {"requests": left, "ceilings": ceilings, "cache": str(environment.cache)}
        report = environment.run("audit", job, observer, next(iter(left.values())).timeout_s)
        found = {key: decode(Sizing, each) for key, each in report.events["sized"]}
        if failure := report.failure:
            if failure.name not in left:
                raise WorkerError(f"{failure.doing}: {failure.reason}")
            kind = "TimeoutError" if failure.status == "timeout" else "WorkerError"
            found.setdefault(failure.name, Sizing(error=failure.reason, kind=kind))
        yield from found.items()
        left = {key: request for key, request in left.items() if key not in found}
