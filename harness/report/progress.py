"""Shows on standard error what a run is doing: a live line in a terminal, plain lines in a log."""

import contextlib
import sys
import time
from collections.abc import Iterator

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from harness.report.console import open_console, styled
from harness.system.observer import Observer
from harness.system.text import harmless

# A log gets only the steps that can take long.
_SLOW_STEPS = ("compiling", "installing", "measuring", "waiting")


class _Log(Observer):
    def __init__(self) -> None:
        self._first_two: list[tuple[int, float]] = []  # points done, and when
        self._doing = ""

    def step(self, text: str) -> None:
        if text.startswith(_SLOW_STEPS) and text != self._doing:
            self.output(f"{text}\n")
        self._doing = text

    def sweeping(self, done: int, total: int) -> None:
        if done < total:
            self.output(f"{self._position(done, total)}\n")

    def output(self, text: str) -> None:
        sys.stderr.write(harmless(text.replace("\r", "\n")))

    def _position(self, done: int, total: int) -> str:
        """Says which point is under way, and about how much time is left.

        The first point pays for start-up, so it sets the pace only until there is a second.
        """
        now, where = time.monotonic(), f"point {min(done + 1, total)} of {total}"
        earlier = [each for each in self._first_two if each[0] < done]
        self._first_two = [*earlier, (done, now)][:2]
        if not earlier:
            return where
        first, then = earlier[-1]
        left_s = (now - then) / (done - first) * (total - done)
        left = f"{left_s:.0f} s" if left_s < 100 else f"{left_s / 60:.0f} min"
        return f"{where}, about {left} left"


class _Live(_Log):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress
        self._sweep = progress.add_task("", visible=False)
        self._line = progress.add_task("", total=None, visible=False)
        self._doing = ""

    def step(self, text: str) -> None:
        if text != self._doing:
            self._doing = text
            self._progress.reset(self._line, description=harmless(text), visible=True)

    def sweeping(self, done: int, total: int) -> None:
        where = self._position(done, total)
        self._progress.update(
            self._sweep, description=where, completed=done, total=total, visible=True
        )

    def output(self, text: str) -> None:
        if text.strip():
            self._progress.console.print(styled(text.rstrip()), soft_wrap=True)


@contextlib.contextmanager
def showing_progress() -> Iterator[Observer]:
    if not sys.stderr.isatty():
        yield _Log()
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(24)
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=open_console(stderr=True),
        transient=True,
        redirect_stdout=False,
        # Drawing takes time from a measurement on the CPU.
        refresh_per_second=4,
    ) as progress:
        yield _Live(progress)


def warn(text: str) -> None:
    _Log().warn(text)
