"""The warm parent: imports torch once, then forks a keeper and its worker for each job.

It never touches the GPU and runs no user code, so every worker starts with a clean CUDA context
and clean compiler state. When the runner lets go of a job, or dies, the keeper kills the worker
with everything that it started.
"""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import traceback
import warnings
from pathlib import Path

from harness.core.events import Crashed, Done, Refused
from harness.engine.worker.channel import Channel
from harness.engine.worker.strays import adopt_orphans, kill_descendants, reap
from harness.engine.worker.warming import keep_bytecode_in, pin_to_core, warm_up, warm_up_compiler
from harness.system.errors import BadInput, explain
from harness.system.pipes import readable

_PR_SET_PDEATHSIG = 1
_POLL_S = 0.01


def serve(control_fd: int, bytecode_folder: str) -> None:
    control = socket.socket(fileno=control_fd)
    # Torch's deprecation notices are about its own code. Users can do nothing with them.
    warnings.filterwarnings("ignore", module=r"torch\.")
    # A rewritten reference, which has no module's name, tries attention backends that may refuse.
    warnings.filterwarnings("ignore", message=".*/sdp_utils", module="<string>")
    pin_to_core()
    keep_bytecode_in(bytecode_folder)
    warm_up(bytecode_folder)
    while True:
        message, fds, _, _ = socket.recv_fds(control, 1, 3)
        reap(wait=False)
        if not message:
            os._exit(0)  # tearing torch down in an orderly way takes a second
        if message == b"c":
            warm_up_compiler()
        if fds and os.fork() == 0:
            try:
                control.close()
                _keep(socket.socket(fileno=fds[0]), *fds[1:])
            finally:
                os._exit(0)
        for fd in fds:
            os.close(fd)


def _keep(control: socket.socket, channel_fd: int, output_fd: int) -> None:
    """Forks a worker for one job, and reports how it ended.

    It returns once nothing of the worker is left, so the end of `control` says that the device is
    free.
    """
    adopt_orphans()
    pid = os.fork()
    if pid == 0:
        try:
            control.close()
            _become_worker(output_fd)
            _work(Channel(channel_fd))
        finally:
            os._exit(0)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    os.close(channel_fd)
    os.close(output_fd)
    # The worker stays unreaped until its group is killed, so that its id cannot be reused.
    while not (ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
        if readable([control.fileno()], _POLL_S):
            break
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    kill_descendants()
    status: int = -signal.SIGKILL
    if ended:
        status = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    with contextlib.suppress(OSError):
        control.sendall(f"{status}\n".encode())
    reap(wait=True)


def _become_worker(output_fd: int) -> None:
    os.setpgid(0, 0)
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError):
        # When memory runs out, the kernel should pick the worker and spare the main process.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.dup2(output_fd, 1)
    os.dup2(output_fd, 2)
    os.close(output_fd)


def _work(channel: Channel) -> None:
    try:
        surroundings, job = channel.receive()
        # Only here, so that an interpreter without a working torch can still say so.
        from harness.engine.worker.jobs import run_job

        # Leaves no __pycache__ beside the user's files.
        sys.dont_write_bytecode = not sys.pycache_prefix
        run_job(job, surroundings, channel)
        channel.send(Done())
    except BadInput as error:
        channel.send(Refused(str(error)))
    except BaseException as error:
        channel.send(Crashed(explain(error), traceback.format_exc()))
