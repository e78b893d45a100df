"""The interpreters that workers run in, each with its warm parent and its own compile caches."""

import atexit
import contextlib
import hashlib
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from harness.core.device import Platform
from harness.core.events import Need, Probed, RanOutOfMemory
from harness.core.jobs import Job, Probe, Surroundings
from harness.core.request import Env, Request
from harness.runner.interpreters import interpreter_for, variables_for
from harness.runner.sharing import Seat
from harness.runner.workers import BOOT, Report, WarmParent, Worker, WorkerError
from harness.system.errors import BadInput
from harness.system.observer import Observer
from harness.system.secrets import without_secrets

# A warm parent holds about 600 MB.
_MOST_WARM = 4
_PROBE_S = 300.0
# The main process's own settings, which may hold credentials, are no business of user code.
_WITHHELD = ("MLFLOW_", "HARNESS_", "PYTEST_")
# Inductor and the profiler print these unasked.
_QUIET = {
    "TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED": "0",
    "TORCHINDUCTOR_MAX_AUTOTUNE_REPORT_CHOICES_STATS": "0",
    "KINETO_LOG_LEVEL": "6",
}
# Variables that change what a compiler or a library does, without being part of a request.
_INFLUENTIAL = (
    *("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_COMPILE", "TRITON_", "PYTORCH_TUNABLEOP_"),
    *(
        "NVIDIA_TF32",
        "TORCH_ALLOW_TF32",
        "HIPBLASLT_",
        "TORCH_BLAS_",
        "TORCH_LINALG_",
        "DISABLE_ADDMM_",
    ),
    *("CUBLAS", "CUDNN_", "TORCH_CUDNN_", "ROCBLAS_", "MIOPEN_", "TORCH_ROCM_"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING", "CUDA_DEVICE_MAX_", "CUDA_MPS_ACTIVE_"),
    *("CUDA_FORCE_PTX", "HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_", "HIP_FORCE_DEV_KERNARG"),
    *("PYTORCH_ALLOC_", "PYTORCH_CUDA_ALLOC_", "PYTORCH_HIP_ALLOC_", "PYTORCH_NO_CUDA_MEMORY_"),
    *("FLASHINFER_", "FLASH_ATTENTION_", "FLA_", "LIGER_", "CCE_", "QUACK_", "CUTE_DSL_"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "ATEN_CPU_", "ONEDNN_", "DNNL_", "LD_PRELOAD"),
)
# Images set the last to describe themselves.
_NOT_INFLUENTIAL = ("CACHE_DIR", "_WORKSPACE_BASE", "_VERSION")


class Environment:
    def __init__(self, python: str, variables: dict[str, str], cache: Path) -> None:
        self.python, self.cache = python, cache
        self._variables = variables
        self._parent, self._restarting = self._start(), threading.Lock()
        self._platforms: dict[str, Platform] = {}
        # Known once a platform is.
        self.gpus = 0
        self.requires: dict[str, tuple[str, ...]] = {}

    def _start(self) -> WarmParent:
        try:
            variables = self._variables | _caches_in(self.cache / "compiled")
            return WarmParent(self.python, variables, self.cache / "bytecode")
        except OSError as error:
            raise BadInput(f"env.python: cannot start {self.python}: {error.strerror}.") from error

    def new_worker(self) -> Worker:
        with self._restarting:
            if not self._parent.alive:
                self._parent.close()
                self._parent = self._start()
            return self._parent.start()

    def surroundings(self, variables: dict[str, str], takes_turns: bool = False) -> Surroundings:
        return Surroundings(str(Path.cwd()), str(self.cache), variables, takes_turns)

    def run(
        self,
        job: Job,
        observer: Observer,
        timeout_s: float,
        variables: dict[str, str] | None = None,
        seat: Seat | None = None,
        worker: Worker | None = None,
    ) -> Report:
        """Runs a job in a new worker, or in one that is ready for it.

        With a seat, the worker takes turns with the others there.
        """
        surroundings = self.surroundings(variables or {}, takes_turns=bool(seat))
        if seat is None:
            if job.device:
                self.settle()
            return (worker or self.new_worker()).run(job, surroundings, observer, timeout_s)
        self.expect_compiles()  # a worker that takes turns follows the compilers
        with seat.with_a_worker():
            worker = worker or self.new_worker()
            report = worker.run(job, surroundings, observer, timeout_s, seat.wait_for)
            if seat.need is Need.NOTHING:  # it was killed in a compile, and its end is work too
                seat.wait_for(Need.SHARED)
            worker.settle()
        seat.fell_short |= bool(report.failure or report.every(RanOutOfMemory))
        return report

    def counted_command(self) -> tuple[list[str], dict[str, str]]:
        """Returns the command and the variables of a process for Nsight Compute to start."""
        command = [self.python, "-u", str(BOOT), "counted", str(self.cache / "bytecode")]
        return command, self._variables | _caches_in(self.cache / "compiled")

    def platform(self, kind: str, observer: Observer) -> Platform:
        """Returns the device and the versions that this environment's workers see.

        `kind` is "cpu", or "auto" for the best device present.
        """
        if kind not in self._platforms:
            observer.step("starting torch")
            try:
                probed = self.run(Probe(device=kind), observer, _PROBE_S).one(Probed)
            except WorkerError as error:
                if self.python == sys.executable:
                    raise
                raise BadInput(f"{self.python} cannot run torch: {error}") from error
            self._platforms[kind] = probed.platform
            self.gpus, self.requires = probed.gpus, probed.requires
        return self._platforms[kind]

    @property
    def compiler_variables(self) -> dict[str, str]:
        return {
            name: without_secrets(text)
            for name, text in sorted(self._variables.items())
            if name.startswith(_INFLUENTIAL)
            and name not in _QUIET
            and not name.endswith(_NOT_INFLUENTIAL)
        }

    @contextlib.contextmanager
    def compile_caches(self, request: Request, platform: Platform) -> Iterator[dict[str, str]]:
        """Yields the variables that keep one compiler's code and tuning away from another's."""
        root = self.cache / "compiled"
        if request.cache == "cold":
            root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory("-cold", dir=root, ignore_cleanup_errors=True) as new:
                yield _caches_in(Path(new))
            return
        env = request.env
        key = self.python, platform.versions, self.compiler_variables, env.vars, env.inductor
        caches = _caches_in(root / hashlib.sha256(repr(key).encode()).hexdigest()[:16])
        yield {name: env.vars.get(name, folder) for name, folder in caches.items()}

    def settle(self) -> None:
        self._parent.settle()

    def expect_compiles(self) -> None:
        self._parent.expect_compiles()

    def interrupt(self) -> None:
        self._parent.interrupt()

    def close(self) -> None:
        self._parent.close()


def _caches_in(folder: Path) -> dict[str, str]:
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


class Environments:
    """Keeps the most recently used environments warm, until this process ends."""

    def __init__(self, variables: dict[str, str] | None = None) -> None:
        """Starts with no environment. `variables` choose the device."""
        self._variables = variables or {}
        self._warm: dict[str, Environment] = {}
        self._changing = threading.Lock()
        atexit.register(self.close)

    def get(self, env: Env, cache: Path, observer: Observer) -> Environment:
        python = interpreter_for(env, cache, observer)
        inherited = (variables_for(python) | self._variables).items()
        variables = _QUIET | {k: v for k, v in inherited if not k.startswith(_WITHHELD)} | env.vars
        key = repr((python, cache, sorted(variables.items())))
        with self._changing:
            # Put last, as the most recently used.
            known = self._warm.pop(key, None)
            self._warm[key] = known or Environment(python, variables, cache)
            if len(self._warm) > _MOST_WARM:
                self._warm.pop(next(iter(self._warm))).close()
            return self._warm[key]

    def interrupt(self) -> None:
        for environment in list(self._warm.values()):
            environment.interrupt()

    def close(self) -> None:
        while self._warm:
            self._warm.popitem()[1].close()
