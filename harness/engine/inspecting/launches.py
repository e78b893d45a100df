"""Profiles one call, for the grid, the registers and the occupancy of each of its kernels."""

import dataclasses
import json
import math
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.autograd.profiler import profile

from harness.core.kernels import Resources
from harness.core.measurement import Timing
from harness.engine.inspecting.binaries import binaries_of, binary_of
from harness.engine.timing.devices import Device
from harness.engine.timing.timers import TimedCall

_MOST_KERNELS, _MOST_LAUNCHES = 64, 2000
_MOST_CODE = 8, 300_000  # kernels, and characters of each
_WARP, _SCHEDULERS, _REGISTERS = 32, 4, 65536
_MOST_BLOCKS = {(7, 5): 16, (8, 6): 16, (8, 7): 16, (8, 9): 24, (12, 0): 24}  # on others, 32
# For launches outside any operator, as those of a CUDA graph are.
_OF_TORCH = re.compile(
    r"\bat::|at_cuda_detail|pytorch_flash|^fmha_cutlass|^triton_(poi|red|per|tem|for)_|nvjet|cublas"
    r"|cudnn|_xmma_|cutlass::Kernel2?<cutlass_|^(ampere|volta|turing)_"
)
_WITH_TENSOR_CORES = re.compile(
    r"nvjet|tensorop|tensorsize|w?g?mma_f|wmma|[shi]1?6?8(16|8|4|32)gemm|flash_[fb]|fmha"
)
_WITHOUT_TENSOR_CORES = re.compile(
    r"simt|_sgemm_\d|ffma|gemv|^void at::native::|^triton_(poi|for)_"
)


@dataclass(frozen=True)
class Inspection:
    resources: tuple[Resources, ...] = ()
    code: dict[str, str] = dataclasses.field(default_factory=dict)  # PTX or SASS, by file name


@dataclass(frozen=True)
class Card:
    """What one SM can hold, and how many there are."""

    processors: int
    threads: int
    registers: int
    shared_bytes: int
    capability: tuple[int, int]

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        warps = math.ceil(threads / _WARP)
        # Each scheduler has its own registers, and hands them out in units of eight a thread.
        of_a_warp = _WARP * 8 * math.ceil(max(1, registers) / 8)
        by_registers = self.registers // _SCHEDULERS // of_a_warp * _SCHEDULERS // warps
        reserved = 1024 if self.capability >= (8, 0) else 0
        by_shared = self.shared_bytes // (128 * math.ceil(max(1, shared_bytes + reserved) / 128))
        most = _MOST_BLOCKS.get(self.capability, 32)
        return max(1, min(most, self.threads // _WARP // warps, by_registers, by_shared))


def is_inspectable(timing: Timing) -> bool:
    """Says whether the timer saw its kernels, and they are few enough to be read in a moment."""
    return 0 < sum(each.launches for each in timing.kernels) <= _MOST_LAUNCHES


def inspected(call: TimedCall, device: Device, libraries: tuple[Path, ...] = ()) -> Inspection:
    """Inspects a call's kernels. `libraries` are binaries in which to look for their code."""
    device.flush_cache()
    device.synchronize()
    with profile(use_device="cuda", use_kineto=True, use_cpu=True) as seen:
        outputs = call()
        device.synchronize()
    del outputs
    with tempfile.TemporaryDirectory() as folder:
        seen.export_chrome_trace(str(file := Path(folder, "trace.json")))
        events = json.loads(file.read_text(errors="replace"), strict=False)["traceEvents"]
    kernels = resources_in(events, _card_of(device))
    binaries, code, resources = binaries_of(kernels, libraries), dict[str, str](), []
    for kernel in kernels:
        if binary := binary_of(kernel, binaries):
            known = kernel.tensor_cores if binary.tensor_cores is None else binary.tensor_cores
            kernel = dataclasses.replace(kernel, spill_bytes=binary.spill_bytes, tensor_cores=known)
            if binary.code and len(code) < _MOST_CODE[0]:
                code.setdefault(binary.file, binary.code[: _MOST_CODE[1]])
        resources.append(kernel)
    return Inspection(tuple(resources), code)


def resources_in(events: list[dict[str, Any]], card: Card) -> list[Resources]:
    """Returns the kernels of a profiler's trace, the longest first."""
    operators = {
        each["args"].get("External id")
        for each in events
        if each.get("cat") == "cpu_op" and each["name"].startswith("aten::")
    }
    groups: dict[object, list[dict[str, Any]]] = {}
    for each in events:
        if each.get("cat") == "kernel" and "registers per thread" in (args := each["args"]):
            key = each["name"], *args["grid"], *args["block"], args["registers per thread"]
            groups.setdefault(key, []).append(each)
    kernels = (_resources_of(each, card, operators - {None}) for each in groups.values())
    return sorted(kernels, key=lambda each: -each.time_us)[:_MOST_KERNELS]


def _resources_of(launches: list[dict[str, Any]], card: Card, operators: set[int]) -> Resources:
    name, args = launches[0]["name"], launches[0]["args"]
    blocks, threads = math.prod(args["grid"]), math.prod(args["block"])
    registers, shared_bytes = args["registers per thread"], args["shared memory"]
    resident = card.resident_blocks(threads, registers, shared_bytes)
    is_without, is_with = _WITHOUT_TENSOR_CORES.search(name), _WITH_TENSOR_CORES.search(name)
    is_own = not (args.get("External id") in operators or _OF_TORCH.search(name))
    return Resources(
        name,
        time_us=sum(each["dur"] for each in launches),
        launches=len(launches),
        blocks=blocks,
        threads=threads,
        registers=registers,
        shared_bytes=shared_bytes,
        resident_blocks=resident,
        occupancy_pct=100 * resident * _WARP * math.ceil(threads / _WARP) / card.threads,
        waves=blocks / (resident * card.processors),
        is_own=is_own,
        # A user's names say nothing.
        tensor_cores=None if is_own else False if is_without else True if is_with else None,
    )


def _card_of(device: Device) -> Card:
    card = torch.cuda.get_device_properties(device.torch_device)
    return Card(
        card.multi_processor_count,
        card.max_threads_per_multi_processor,
        _REGISTERS,
        card.shared_memory_per_multiprocessor,
        (card.major, card.minor),
    )
