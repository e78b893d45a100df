"""The judge's handle on the candidate's process: a fork of the judge, joined to it by a pipe.

Orders are pickled. Replies come from a process that has run the candidate, so they are JSON, and
each must repeat a number that came with its order.
"""

import ctypes
import json
import math
import os
import pickle
import secrets
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from harness.core.codec import encode
from harness.engine.trials.judging import Broken, Wrong
from harness.engine.trials.judging.failures import failure_of
from harness.system.errors import death

_MOST_REPLY_BYTES = 2**22
_PR_SET_PDEATHSIG = 1
_POLL_S = 0.05


class CandidateProcess:
    def __init__(self, make_side: Callable[[], object]) -> None:
        """Forks, so neither the GPU nor a thread pool may have been used yet.

        Orders name methods of the object that `make_side` returns.
        """
        self._connection, theirs = Pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self._connection.close()
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                _serve(theirs, make_side())
            finally:
                os._exit(0)
        theirs.close()
        self.detail = ""  # the traceback of a failure
        self.patience_s = math.inf  # after which it is killed for not replying
        self._end = ""  # how it ended

    def ask(self, order: str, *arguments: Any) -> Any:
        if self._end:
            raise Broken(self._end)
        number, started = secrets.token_hex(8), time.monotonic()
        try:
            self._connection.send((number, order, arguments))
            # A program that the candidate started can hold the pipe open.
            while not self._connection.poll(_POLL_S):
                if os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    raise EOFError
                if time.monotonic() - started > self.patience_s:
                    os.kill(self._pid, signal.SIGKILL)
                    self._end = f"it gave no answer in {self.patience_s:.0f} s"
                    raise Broken(self._end)
            repeated, kind, value = json.loads(self._connection.recv_bytes(_MOST_REPLY_BYTES))
        except (EOFError, ConnectionError) as error:
            status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self._end = death("its process", status)
            raise Broken(self._end) from error
        except (OSError, ValueError, TypeError):
            repeated = None
        if repeated != number:
            raise Wrong("it wrote to the pipe between it and the judge")
        if kind == "done":
            return value
        self.detail = str(value[1])
        raise (Wrong if kind == "wrong" else Broken)(str(value[0])[:4000])


def _serve(connection: "Connection[Any, Any]", side: object) -> None:
    while True:
        number, order, arguments = pickle.loads(connection.recv_bytes())
        try:
            reply = "done", encode(getattr(side, order)(*arguments))
        except Wrong as error:
            reply = "wrong", (str(error), "")
        except BaseException as error:
            reply = "failed", failure_of(error)
        connection.send_bytes(json.dumps([number, *reply]).encode())
