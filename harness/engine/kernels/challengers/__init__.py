"""Tuned Triton kernels for built-in tasks. Each is a candidate's file, as a user would write it."""

from pathlib import Path

from harness.core.request import Request
from harness.core.spec import Sources
from harness.system.errors import BadInput
from harness.system.files import read_text


def challenger_sources(request: Request) -> Sources:
    files = {path.stem: path for path in sorted(Path(__file__).parent.glob("[!_]*.py"))}
    if request.task.path or request.task.title not in files:
        raise BadInput(f"{request.task.title} has no challenger. These have: {', '.join(files)}.")
    path = files[request.task.name]
    return Sources(path.name, {path.name: read_text(path)})
