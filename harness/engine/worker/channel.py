"""A worker's line to the runner: one JSON event a line, apart from anything user code prints."""

import json
import os
import socket
from typing import Any

from harness.core.codec import encode


class Channel:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)

    def read_line(self) -> bytes:
        with self._socket.makefile("rb") as file:
            return file.readline()

    def send(self, kind: str, value: Any = None) -> None:
        self._socket.sendall(json.dumps([kind, encode(value)]).encode() + b"\n")

    def close(self) -> None:
        self._socket.close()

    def step(self, doing: str, name: str = "") -> None:
        """From here on, time and any crash are charged to the implementation `name`."""
        self.send("step", {"doing": doing, "name": name})
