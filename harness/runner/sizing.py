"""Has workers size many tasks, and starts another wherever one ends early."""

import dataclasses
from collections.abc import Iterator

from harness.core.ceilings import Ceilings
from harness.core.events import TaskSized
from harness.core.jobs import SizeTasks
from harness.core.request import Request
from harness.core.sizing import Sizing
from harness.runner.environments import Environment
from harness.runner.workers import WorkerError
from harness.system.observer import Observer


def size_all(
    environment: Environment,
    requests: dict[str, Request],
    ceilings: Ceilings,
    quality: bool,
    observer: Observer,
) -> Iterator[tuple[str, Sizing]]:
    left = dict(requests)
    while left:
        timeout_s = next(iter(left.values())).timeout_s
        report = environment.run(SizeTasks(left, ceilings, quality), observer, timeout_s)
        sizings = {event.key: event.sizing for event in report.every(TaskSized)}
        if failure := report.failure:
            if failure.name not in left:
                raise WorkerError(f"{failure.doing}: {failure.reason}")
            kind = "TimeoutError" if failure.status == "timeout" else "WorkerError"
            if sized := sizings.get(failure.name):
                sizings[failure.name] = dataclasses.replace(sized, unsearched=failure.reason)
            else:
                sizings[failure.name] = Sizing(error=failure.reason, kind=kind)
        yield from sizings.items()
        left = {key: request for key, request in left.items() if key not in sizings}
