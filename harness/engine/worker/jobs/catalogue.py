"""Lists the built-in tasks."""

from pathlib import Path

from harness.core.request import TaskRequest
from harness.engine.tasks.loading import tasks_of
from harness.engine.tasks.sources import builtin_sources, catalogue_names
from harness.engine.worker.channel import Channel


def run(channel: Channel, cache: str) -> None:
    for name in catalogue_names():
        [task] = tasks_of(builtin_sources(name), TaskRequest(), Path(cache))
        channel.send(
            "task",
            {
                "name": name,
                "summary": task.summary,
                "shape": task.shape,
                "dtype": task.dtype,
                "library": task.library is not None,
            },
        )
