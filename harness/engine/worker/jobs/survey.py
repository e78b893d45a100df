"""Lists the tasks in a folder, or the dimensions of each shape that one task's file lists."""

from pathlib import Path
from typing import Any

from harness.core.codec import decode
from harness.core.request import TaskRequest
from harness.engine.tasks.finding import tasks_in
from harness.engine.tasks.loading import sources_of, tasks_of
from harness.engine.worker.channel import Channel


def run(channel: Channel, folder: str = "", task: Any = None, cache: str = "") -> None:
    if folder:
        channel.step("looking for tasks")
        channel.send("found", [str(path) for path in tasks_in(Path(folder))])
    else:
        channel.step("loading the task")
        asked = decode(TaskRequest, task)
        tasks = tasks_of(sources_of(asked), asked, Path(cache))
        channel.send("found", [list(each.shape) for each in tasks])
