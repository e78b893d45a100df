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

    def receive(self) -> tuple[Surroundings, Job]:
        with self._socket.makefile("rb") as file:
            return from_line(Surroundings, file.readline()), from_line(Job, file.readline())

    def send(self, event: Event) -> None:
        self._socket.sendall(to_line(event))

    def wait_for(self, need: Need) -> int:
        """Waits until the need is met, and returns the number of other workers on the device."""
        self.send(TurnWanted(need.value))
        with self._socket.makefile("rb") as file:
            return int(file.readline())

    def close(self) -> None:
        self._socket.close()
