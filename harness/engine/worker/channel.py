"""A worker's socket to the runner: one record a line, apart from anything that user code prints."""

import os
import socket

from harness.core.codec import from_line, to_line
from harness.core.events import Event, Need, TurnWanted
from harness.core.jobs import Job, Surroundings


class Channel:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._lines = self._socket.makefile("rb")

    def receive(self) -> tuple[Surroundings, Job]:
        """Waits for a job, and takes on the folder and the variables that come with it."""
        surroundings = from_line(Surroundings, self._lines.readline())
        os.chdir(surroundings.cwd)
        os.environ.update(surroundings.variables)
        return surroundings, from_line(Job, self._lines.readline())

    def send(self, event: Event) -> None:
        self._socket.sendall(to_line(event))

    def wait_for(self, need: Need) -> int:
        """Waits until the need is met, and returns the number of other workers on the device."""
        self.send(TurnWanted(need.value))
        return int(self._lines.readline())

    def close(self) -> None:
        self._lines.close()
        self._socket.close()
