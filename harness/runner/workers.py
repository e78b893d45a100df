"""Runs jobs in workers that are forked from a warm parent, each under a time limit."""

import codecs
import contextlib
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from harness.core.codec import from_line, to_line
from harness.core.events import (
    Activity,
    CodeGenerated,
    Crashed,
    Done,
    Event,
    Need,
    Refused,
    TurnWanted,
)
from harness.core.jobs import Job, Surroundings
from harness.system.errors import BadInput, Failure, death
from harness.system.limits import MOST_KEPT_OUTPUT, MOST_SHOWN_OUTPUT
from harness.system.observer import Observer
from harness.system.pipes import readable
from harness.system.secrets import without_secrets

BOOT = Path(__file__).parents[1] / "engine" / "worker" / "boot.py"
# Importing torch from a cold network disk can take minutes.
_START_S = 600.0
_PARTING_S = 1.0

E = TypeVar("E", bound=Event)


class WorkerError(Failure):
    """A worker could not do a job on which the whole run depends."""


@dataclass(frozen=True)
class Ending:
    """How a worker came to a bad end."""

    status: str  # failed or timeout
    reason: str
    name: str  # the implementation at fault, if it was one
    doing: str


@dataclass
class Report:
    """All that a worker sent before it ended."""

    events: list[Event] = field(default_factory=list)
    failure: Ending | None = None
    output: str = ""

    def every(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    def one(self, kind: type[E]) -> E:
        """Returns the answer to a job on which the run depends, or raises WorkerError."""
        if self.failure:
            raise WorkerError(f"{self.failure.doing}: {self.failure.reason}")
        [event] = self.every(kind)
        return event


class WarmParent:
    """A process that starts importing torch at once, and forks a worker for each job.

    Several threads may have workers at once. It ends when it is closed, or when this process does.
    """

    def __init__(self, python: str, variables: dict[str, str], bytecode: Path) -> None:
        self._python = python
        self._control, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [python, "-u", BOOT, str(theirs.fileno()), bytecode],
                # Without this, asking whether there is a GPU would make CUDA unusable in forks.
                env=variables | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                # It must outlive a signal to the main process's group, to clean up after it.
                start_new_session=True,
            )
        self._workers: set[Worker] = set()  # those that may still hold the device
        self._has_compiler = self.has_compiled = False

    @property
    def alive(self) -> bool:
        return self._control.fileno() != -1 and self._process.poll() is None

    def interrupt(self) -> None:
        """Ends each job under way with a WorkerError. It is called from another thread."""
        for worker in self._workers.copy():
            worker.interrupt()

    def close(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()
        for worker in self._workers.copy():
            worker.kill()
            worker.settle(_PARTING_S)
        self._log.close()

    def start(self) -> "Worker":
        """Forks a worker, which waits for its job."""
        self.settle(0)
        if self.has_compiled:
            self.expect_compiles()
        control, their_control = socket.socketpair()
        channel, their_channel = socket.socketpair()
        output, their_output = os.pipe()
        with their_control, their_channel, contextlib.suppress(OSError):
            theirs = [their_control.fileno(), their_channel.fileno(), their_output]
            socket.send_fds(self._control, [b"j"], theirs)
        os.close(their_output)
        self._workers.add(worker := Worker(self, control, channel, output))
        return worker

    def settle(self, most_s: float = _START_S) -> None:
        """Waits until every worker that has ended has let go of the device."""
        for worker in self._workers.copy():
            if worker.has_ended and worker.settle(most_s):
                self._workers.discard(worker)

    def expect_compiles(self) -> None:
        """Has it import the compiler, which each later worker would otherwise spend a second on."""
        if not self._has_compiler:
            self._has_compiler = True
            with contextlib.suppress(OSError):  # another thread may have closed it
                self._control.sendall(b"c")

    def last_words(self) -> str:
        with contextlib.suppress(ValueError):  # another thread may have closed it
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            return f"{self._python} ended unexpectedly. {last}".strip()
        return f"{self._python} was stopped."


class Worker:
    """One forked process. `control` leads to its keeper, which kills it when that is shut."""

    def __init__(
        self, parent: WarmParent, control: socket.socket, channel: socket.socket, output: int
    ) -> None:
        self._parent, self._control, self._channel = parent, control, channel
        self._output = os.fdopen(output, "rb")
        self._settling = threading.Lock()
        self.has_ended = False  # nothing more will be read from it

    @property
    def is_waiting(self) -> bool:
        """Says whether it is alive, and has sent nothing."""
        return not (self.has_ended or readable([self._control.fileno(), self._channel.fileno()], 0))

    def give(self, job: Job, surroundings: Surroundings) -> None:
        with contextlib.suppress(ConnectionError):
            self._channel.sendall(to_line(surroundings) + to_line(job))

    def run(
        self,
        job: Job,
        surroundings: Surroundings,
        observer: Observer,
        timeout_s: float,
        wait_for: Callable[[Need], int] | None = None,
    ) -> Report:
        """Has it do its last job, and returns all that it sent.

        Each implementation gets `timeout_s` in all, and so does each other step. Raises BadInput if
        it refuses the job. `wait_for` gives it its turns on a shared device.
        """

        def give_turn(need: Need) -> None:
            others = wait_for(need) if wait_for else 0
            with contextlib.suppress(ConnectionError):
                self._channel.sendall(f"{others}\n".encode())

        watch = _Watch(observer, timeout_s, give_turn)
        try:
            self.give(job, surroundings)
            watch.follow(self._channel.fileno(), self._output.fileno(), self._control.fileno())
            self.kill()
            watch.conclude(self._exit_status())
        except BaseException:
            self.end()
            self.settle(_PARTING_S)
            raise
        self.end()
        self._parent.has_compiled |= bool(watch.report.every(CodeGenerated))
        if refusals := watch.report.every(Refused):
            raise BadInput(refusals[0].message)
        return watch.report

    def kill(self) -> None:
        """Has it killed with all that it started. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)

    def end(self) -> None:
        self.kill()
        self._channel.close()
        self._output.close()
        self.has_ended = True

    def settle(self, most_s: float = _START_S) -> bool:
        """Waits until it has let go of the device, and says whether it has."""
        if not self._settling.acquire(timeout=most_s):
            return False
        try:
            while self._control.fileno() != -1 and readable([self._control.fileno()], most_s):
                if not self._received():
                    self._control.close()
            return self._control.fileno() == -1
        finally:
            self._settling.release()

    def _exit_status(self) -> int:
        if status := self._received():
            return int(status)
        raise WorkerError(self._parent.last_words())

    def _received(self) -> bytes:
        with contextlib.suppress(OSError):
            return self._control.recv(64)
        return b""


class _Watch:
    """Reads a worker's events and output until it ends or a time limit passes."""

    def __init__(
        self, observer: Observer, timeout_s: float, give_turn: Callable[[Need], None]
    ) -> None:
        self.report, self._give_turn = Report(), give_turn
        self._observer, self._timeout_s = observer, timeout_s
        self._doing, self._name = "starting the worker", ""
        self._spent_s: dict[str, float] = defaultdict(float)
        self._since = time.monotonic()
        self._deadline = self._since + _START_S
        self._done = self._timed_out = False
        self._unread, self._shown = b"", 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def follow(self, channel: int, output: int, control: int) -> None:
        readers = {output: self._on_output, channel: self._on_events}
        while (left_s := self._deadline - time.monotonic()) > 0:
            wait_s = 0 if self._done else min(left_s, 3600)
            ready = readable([*readers, control], wait_s)
            if ready == [control] or not (ready or wait_s):
                return  # the worker has ended, and all that it sent has been read
            for fd in [fd for fd in readers if fd in ready]:
                try:
                    data = os.read(fd, 1 << 16)
                except ConnectionError:
                    data = b""
                readers[fd](data)
                if not data:
                    del readers[fd]
        self._timed_out = True

    def conclude(self, exit_status: int) -> None:
        if self._done:
            return
        if self._timed_out:
            status, reason = "timeout", f"not done after timeout_s={self._timeout_s:g}"
        elif crashes := self.report.every(Crashed):
            status, reason = "failed", crashes[0].reason
            self.report.output += crashes[0].traceback
        else:
            status, reason = "failed", death("the worker", exit_status)
        self.report.failure = Ending(status, reason, self._name, self._doing)

    def _on_output(self, data: bytes) -> None:
        if text := self._decoder.decode(data, final=not data):
            self.report.output = (self.report.output + text)[-MOST_KEPT_OUTPUT:]
            room, self._shown = MOST_SHOWN_OUTPUT - self._shown, self._shown + len(text)
            if room >= 0:
                cut = "\n[The rest of this output is not shown.]\n" if len(text) > room else ""
                self._observer.output(without_secrets(text[:room]) + cut)

    def _on_events(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for event in (from_line(Event, line) for line in lines):
            if isinstance(event, Activity):
                self._on_step(event.doing, event.name)
            elif isinstance(event, TurnWanted):
                self._on_turn(Need(event.need))
            elif isinstance(event, Done):
                self._done = True
            else:
                self.report.events.append(event)

    def _on_turn(self, need: Need) -> None:
        """Waits for the worker's turn, which does not count towards its time limit."""
        asked_at = time.monotonic()
        self._give_turn(need)
        waited_s = time.monotonic() - asked_at
        self._since, self._deadline = self._since + waited_s, self._deadline + waited_s

    def _on_step(self, doing: str, name: str) -> None:
        now = time.monotonic()
        self._spent_s[self._name or self._doing] += now - self._since
        self._doing, self._name, self._since = doing, name, now
        self._deadline = now + self._timeout_s - self._spent_s[name or doing]
        self._observer.step(f"{doing} ({name})" if name and doing != "timing" else doing)
