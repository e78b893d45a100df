"""The MCP server: four tools, which take turns, report their progress and can be cancelled."""

import contextlib
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, TextContent
from pydantic import Field

from harness.api import open_judge
from harness.pipeline.agents import Reply, Tools
from harness.pipeline.run import Pipeline
from harness.runner.pools import DEFAULT_POOL
from harness.system.errors import BadInput, Failure
from harness.system.observer import Observer
from harness.system.provenance import VERSION
from harness.system.secrets import without_secrets

_INSTRUCTIONS = (
    "Judges GPU kernels against a task's reference and its best standard tools. Call "
    "describe_task, then judge_kernel with the same overrides and shapes. The source "
    "runs with the user's rights."
)
_PROGRESS_S = 0.25

Overrides = Annotated[
    list[str],
    Field(description='As on the command line, such as ["task=softmax", "task.dtype=fp16"]'),
]
Shapes = Annotated[
    list[dict[str, Any]] | None,
    Field(
        description='Sizes to judge at, such as [{"rows": 8, "cols": 1000}]. Default: the task\'s'
    ),
]
Source = Annotated[str, Field(description="A Python file that defines run, or a CUDA file")]


class _Cancelled(BaseException):
    pass


class _Progress(Observer):
    """Remembers the latest step, and stops the work at the next one once it is cancelled."""

    def __init__(self) -> None:
        self.doing, self.is_cancelled = "", False

    def step(self, text: str) -> None:
        if self.is_cancelled:
            raise _Cancelled
        self.doing = text


class _Turns:
    """Runs one tool at a time, in a thread, so that the server still hears its client."""

    def __init__(self, progress: _Progress) -> None:
        self._progress, self._turn = progress, anyio.Lock()

    async def take(self, context: Context, work: Callable[[], Reply]) -> CallToolResult:
        ended: list[Reply | BaseException] = []

        def attempt() -> None:
            try:
                ended.append(work())
            except BaseException as error:
                ended.append(error)

        async with self._turn:
            self._progress.doing, self._progress.is_cancelled = "starting", False
            (thread := threading.Thread(target=attempt, daemon=True)).start()
            try:
                await self._follow(thread, context)
            finally:
                with anyio.CancelScope(shield=True):
                    await self._stop(thread)
        if isinstance(reply := ended[0], BadInput | Failure | OSError):
            raise ToolError(without_secrets(str(reply))[:1500])
        if isinstance(reply, BaseException):
            raise reply
        text = TextContent(type="text", text=json.dumps(reply, separators=(",", ":")))
        return CallToolResult(content=[text], structured_content=reply)

    async def _follow(self, thread: threading.Thread, context: Context) -> None:
        reports = 0
        while True:
            await anyio.to_thread.run_sync(thread.join, _PROGRESS_S)
            if not thread.is_alive():
                return
            reports += 1
            await context.report_progress(reports, message=self._progress.doing)

    async def _stop(self, thread: threading.Thread) -> None:
        while thread.is_alive():
            self._progress.is_cancelled = True
            DEFAULT_POOL.warm.interrupt()
            await anyio.to_thread.run_sync(thread.join, _PROGRESS_S)


def serve(config_dir: Path | None) -> None:
    pipeline = Pipeline(progress := _Progress())
    tools = Tools(
        pipeline, lambda words, shapes: open_judge(pipeline, words, config_dir, {}, shapes)
    )
    server = MCPServer("harness", instructions=_INSTRUCTIONS, version=VERSION, log_level="WARNING")
    turns = _Turns(progress)

    @server.tool()
    async def describe_task(
        context: Context, overrides: Overrides, shapes: Shapes = None
    ) -> CallToolResult:
        """Gives a task's reference and signature, and each shape's floor and time to beat."""
        return await turns.take(context, lambda: tools.describe_task(overrides, shapes))

    @server.tool()
    async def judge_kernel(
        context: Context, overrides: Overrides, source: Source, shapes: Shapes = None
    ) -> CallToolResult:
        """Checks a kernel at every shape and on hard inputs and, if it is right, times it."""
        return await turns.take(context, lambda: tools.judge_kernel(overrides, shapes, source))

    @server.tool()
    async def profile_kernel(
        context: Context, overrides: Overrides, source: Source, shapes: Shapes = None
    ) -> CallToolResult:
        """Says what holds a right kernel back, with the evidence and what a cure could gain."""
        return await turns.take(context, lambda: tools.profile_kernel(overrides, shapes, source))

    @server.tool()
    async def best_kernel(
        context: Context, overrides: Overrides, shapes: Shapes = None
    ) -> CallToolResult:
        """Gives the source of the fastest stored kernel that is right at every shape."""
        return await turns.take(context, lambda: tools.best_kernel(overrides, shapes))

    with contextlib.closing(tools):
        server.run("stdio")
