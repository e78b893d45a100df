"""Measures ceilings, with the timer and the rests that tasks get."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from harness.core.ceilings import COPY_BYTES, US_PER_S
from harness.core.events import Activity, Calibrated, Sink
from harness.core.jobs import Calibrate
from harness.core.measurement import Timing
from harness.core.request import TimerSettings
from harness.engine.internals import scaled_mm
from harness.engine.tasks.catalogue import gemm
from harness.engine.tensors import torch_dtype
from harness.engine.tf32 import allow_tf32
from harness.engine.timing.devices import Device
from harness.engine.timing.sampling import sample
from harness.engine.timing.timers import TimedCall, create_timer
from harness.system.errors import explain

_SETTINGS = TimerSettings(min_samples=5, max_s=0.5)
# The CPU's matrices double in size until a product takes this long.
_CPU_PRODUCT_US = 10_000


def calibrate(device: Device, job: Calibrate, send: Sink) -> Calibrated:
    calibration = _Calibration(device)
    bytes_per_s, flops_per_s, unmeasured = dict[str, float](), dict[str, float](), dict[str, str]()
    if job.bandwidth:
        send(Activity("measuring bandwidth"))
        bytes_per_s = calibration.bandwidths()
    for precision in job.precisions:
        send(Activity(f"measuring the {precision} peak"))
        device.release_memory()
        try:
            flops_per_s[precision] = calibration.peak(precision)
        except RuntimeError as error:
            unmeasured[precision] = explain(error, 300)
    copy_us, special_per_s = dict[str, float](), dict[str, float]()
    if job.limits:
        send(Activity("measuring small copies"))
        copy_us, special_per_s = calibration.small_copies(), calibration.special_rates()
    shared = calibration.shared
    return Calibrated(bytes_per_s, flops_per_s, unmeasured, shared, copy_us, special_per_s)


class _Calibration:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._timer = create_timer("trace", device, _SETTINGS)
        self.shared = False

    def bandwidths(self) -> dict[str, float]:
        return {
            name: self._best_rate([(moved, call) for call in calls], matrix_work=False)
            for name, (moved, calls) in self._device.bandwidth_kernels().items()
        }

    def small_copies(self) -> dict[str, float]:
        """Returns the µs of the best copy, by the bytes that it moves."""
        times = {}
        for moved in COPY_BYTES:
            ways = [(moved, call) for call in _copy_calls(moved, self._device.torch_device)]
            times[str(moved)] = moved / self._best_rate(ways, matrix_work=False) * US_PER_S
        return times

    def special_rates(self) -> dict[str, float]:
        if not importlib.util.find_spec("triton"):
            return {}
        from harness.engine.timing.devices.bandwidth import exponentials

        way = exponentials(self._device.torch_device, self._device.info().processors)
        return {"exp": self._best_rate([way], matrix_work=False)}

    def peak(self, precision: str) -> float:
        allow_tf32(precision == "tf32")
        dtype = torch_dtype("fp32" if precision == "tf32" else precision)

        def product(m: int, n: int, k: int) -> tuple[int, functools.partial[Any]]:
            inputs = gemm.make_inputs(m, n, k, dtype=dtype, device=self._device.torch_device)
            return 2 * m * n * k, functools.partial(gemm.library, *inputs)

        info = self._device.info()
        if info.kind == "cpu":
            return self._best_rate([self._grown(product)], matrix_work=True)
        # Tiles of the first two shapes fill the SMs evenly.
        rows = 32 * info.processors
        shapes = (rows, 4096, 16384), (2 * rows, 4096, 8192), (8192, 8192, 8192)
        ways = [product(*shape) for shape in shapes]
        more = [(flops, _other_way(*call.args)) for flops, call in ways[:2] if precision != "int8"]
        return self._best_rate([*ways, *more], matrix_work=True)

    def _grown(
        self, product: Callable[[int, int, int], tuple[int, TimedCall]]
    ) -> tuple[int, TimedCall]:
        size = 128
        while True:
            flops, call = product(size, size, size)
            if min(self._device.elapsed_us(call) for _ in range(2)) > _CPU_PRODUCT_US:
                return flops, call
            size *= 2

    def _best_rate(self, ways: list[tuple[int, TimedCall]], *, matrix_work: bool) -> float:
        calls = {str(index): call for index, (_, call) in enumerate(ways)}
        for call in calls.values():
            call()  # compiles, outside the sampling budget
        timings = sample(calls, self._timer, self._device, _SETTINGS, matrix_work=matrix_work)
        self.shared |= any(state.shared for each in timings.values() for state in each.states)
        return max(
            amount / self._time_us(timing) * US_PER_S
            for (amount, _), timing in zip(ways, timings.values(), strict=True)
        )

    def _time_us(self, timing: Timing) -> float:
        # On a CPU, other programs only ever add time.
        return min(timing.samples_us) if self._timer.name == "wall" else timing.time_us


def _copy_calls(moved: int, device: torch.device) -> list[TimedCall]:
    """Returns several ways to read half of these bytes, and write the other half."""
    source = torch.randn(moved // 8, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    calls: list[TimedCall] = [lambda: target.copy_(source), lambda: torch.neg(source, out=target)]
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        from harness.engine.timing.devices.bandwidth import triton_copies

        calls += triton_copies(source, target)
    return calls


def _other_way(a: torch.Tensor, b: torch.Tensor) -> TimedCall:
    """Returns a matmul of the same size that reaches another of the vendor's kernels."""
    if a.dtype == torch_dtype("fp8"):
        one = torch.ones((), device=a.device)
        options: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": True}
        return functools.partial(scaled_mm, a, b.T, one, one, **options)
    return functools.partial(torch.mm, a, b.view(b.shape[::-1]))
