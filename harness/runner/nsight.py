"""Starts Nsight Compute, and reads its report."""

import contextlib
import csv
import io
import math
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from harness.core.kernels import Counters
from harness.system.errors import Failure

# Each launch is replayed about seven times, with the device's memory saved and restored.
MOST_LAUNCHES = 50
_SHARE = ".avg.pct_of_peak_sustained_elapsed"
_UNITS = {
    "memory": "gpu__dram_throughput",
    "L2": "lts__t_sectors",
    "L1 and shared memory": "l1tex__data_pipe_lsu_wavefronts",
    "tensor cores": "sm__pipe_tensor_cycles_active",
    "fp32": "sm__pipe_fma_cycles_active",
    "fp64": "sm__pipe_fp64_cycles_active",
    "integer and logic": "sm__pipe_alu_cycles_active",
    "special functions": "sm__inst_executed_pipe_xu",
}
_SECTORS = "l1tex__t_sectors_pipe_lsu_mem_global_op_{}.sum"
_USED = "smsp__sass_average_data_bytes_per_sector_mem_global_op_{}.pct"
_LOCAL = "l1tex__t_bytes_pipe_lsu_mem_local_op_{}.sum"
_TIME, _CYCLES = "gpu__time_duration.sum", "sm__cycles_elapsed.sum"
_READ, _WRITTEN = "dram__bytes_read.sum", "dram__bytes_write.sum"
_SHARED = "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"
_CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
_WAYS = "ld", "st"
_METRICS = (
    *(_TIME, _CYCLES, _READ, _WRITTEN, _SHARED, _CONFLICTS),
    *(each.format(way) for each in (_SECTORS, _USED, _LOCAL) for way in _WAYS),
    *(each + _SHARE for each in _UNITS.values()),
)
_SECTOR_BYTES = 32
_READING_S = 60


class NoCounters(Failure):
    """The counters cannot be had. The message says why, and how to get them."""


def find_ncu(variables: dict[str, str]) -> str:
    folders = [
        variables.get("PATH", os.defpath),
        Path(variables.get("CUDA_HOME", "/usr/local/cuda"), "bin"),
        *sorted(Path("/opt/nvidia/nsight-compute").glob("*"), reverse=True),
    ]
    if program := shutil.which("ncu", path=os.pathsep.join(map(str, folders))):
        return program
    raise NoCounters(
        "Nsight Compute is missing. It comes with the CUDA toolkit: put its ncu on the PATH"
    )


class Profiled:
    """A command under Nsight Compute, which waits for its standard input."""

    def __init__(self, ncu: str, command: list[str], variables: dict[str, str]) -> None:
        self._ncu, self._folder = ncu, tempfile.TemporaryDirectory()
        self._report, self._log = (
            Path(self._folder.name, "call.ncu-rep"),
            Path(self._folder.name, "log"),
        )
        options = ["--clock-control", "none", "--profile-from-start", "off"]
        options += ["--launch-count", str(MOST_LAUNCHES + 1), "--metrics", ",".join(_METRICS)]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [ncu, *options, "--export", self._report, *command],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def report(self, given: bytes, timeout_s: float) -> tuple[bytes, str]:
        """Lets the command go on, and returns the report: as ncu wrote it, and as CSV."""
        try:
            self._process.communicate(given, timeout_s)
        except subprocess.TimeoutExpired:
            raise NoCounters(f"ncu was not done after timeout_s={timeout_s:g}") from None
        if self._process.returncode or not self._report.exists():
            raise NoCounters(_cause_in(self._log.read_text(errors="replace")))
        command = [self._ncu, "--import", str(self._report), "--csv", "--page", "raw"]
        read = subprocess.run(
            [*command, "--print-units", "base"],
            capture_output=True,
            text=True,
            check=False,
            timeout=_READING_S,
            env=os.environ | {"LC_ALL": "C"},
        )
        return self._report.read_bytes(), read.stdout

    def close(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(OSError), self._process:  # closes its input, and waits
            pass
        self._folder.cleanup()


def counters_in(table: str) -> tuple[Counters, ...]:
    """Reads ncu's raw page, in which the first row has the units."""
    start = max(0, table.find('"ID"'))
    launches = tuple(map(_counters_of, list(csv.DictReader(io.StringIO(table[start:])))[1:]))
    if not 0 < len(launches) <= MOST_LAUNCHES:
        raise NoCounters(f"a call must have 1 to {MOST_LAUNCHES} kernels to be counted")
    return launches


def _counters_of(row: dict[str, str]) -> Counters:
    def number(metric: str) -> float:
        with contextlib.suppress(KeyError, ValueError):
            if math.isfinite(value := float(row[metric].replace(",", ""))):
                return value
        raise NoCounters(f"this ncu gave no {metric} on this card. A newer one may")

    # Loads that bypass the registers, as a matmul's do, read as 0% used.
    used = {way: share / 100 for way in _WAYS if (share := number(_USED.format(way)))}
    sectors = {way: _SECTOR_BYTES * number(_SECTORS.format(way)) for way in used}
    busy = {}
    for unit, metric in _UNITS.items():
        with contextlib.suppress(NoCounters):  # not every card has every unit
            busy[unit] = number(metric + _SHARE)
    return Counters(
        row["Kernel Name"],
        time_us=number(_TIME) / 1e3,
        read_bytes=number(_READ),
        written_bytes=number(_WRITTEN),
        local_bytes=sum(number(_LOCAL.format(way)) for way in _WAYS),
        sector_bytes=sum(sectors.values()),
        unused_bytes=sum(sectors[way] * max(0, 1 - used[way]) for way in used),
        shared_accesses=number(_SHARED),
        bank_conflicts=number(_CONFLICTS),
        cycles=number(_CYCLES),
        busy_pct=busy or {"memory": number(_UNITS["memory"] + _SHARE)},
    )


def _cause_in(log: str) -> str:
    if "ERR_NVGPUCTRPERM" in log:
        return (
            "this user may not read the GPU's counters. Run as root (in a container, with "
            "--cap-add SYS_ADMIN), or load the driver with NVreg_RestrictProfilingToAdminUsers=0"
        )
    lines = [each for each in log.splitlines() if each.strip() and "==PROF==" not in each]
    own = [each for each in lines if not each.startswith("==")]
    errors = [each for each in lines if each.startswith("==ERROR==") and "error code" not in each]
    return f"ncu failed: {(errors[:1] or own[-1:] or lines[-1:] or ['it said nothing'])[0][:300]}"
