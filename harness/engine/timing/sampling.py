"""Decides when to read a timer: in turns, with rests, until every median is stable."""

import contextlib
import dataclasses
import gc
import statistics
import time
from collections.abc import Callable, Iterator

from harness.core.measurement import Timing
from harness.core.request import TimerSettings
from harness.core.statistics import median_noise
from harness.engine.timing.devices import Device
from harness.engine.timing.timers import TimedCall, Timer

# A reading is a burst short enough for the power cap not to react.
_BURST_US = 3500
# Several calls get this many rounds at least, so that none is always last.
_MOST_TURNS = 3
# Starting the profiler costs as much as eight samples, so those rounds should usually be enough.
# With fewer samples, a short kernel's median hops between ticks of the GPU's clock.
_USUAL_SAMPLES = 21
_LEAST_SAMPLES = 3
# Processes differ by this much, so a median that is known more finely gains nothing.
_FINEST_US = 0.1
# After matrix work a GPU rests this many times as long as it worked, up to a limit.
_REST_FACTOR = 20
LONGEST_REST_S = 0.1

# Wraps every use of the call that it names. If it swallows an error, that call drops out.
Guard = Callable[[str], contextlib.AbstractContextManager[object]]


def sample(
    calls: dict[str, TimedCall],
    timer: Timer,
    device: Device,
    settings: TimerSettings,
    *,
    matrix_work: bool,
    guard: Guard = contextlib.nullcontext,
) -> dict[str, Timing]:
    """Times the calls side by side, so that a drifting clock treats them alike."""
    rests = matrix_work and not timer.bare and device.torch_device.type == "cuda"
    rest_s = LONGEST_REST_S  # compiling and checking have just worked the card
    readings: dict[str, list[Timing]] = {name: [] for name in calls}
    spent_s, rounds, turns = 0.0, 0, min(_MOST_TURNS, len(calls))
    with device.turns.quiet(), _no_collection():
        while readings:
            started = time.monotonic()
            names = list(readings)
            first = rounds % len(names)
            for name in names[first:] + names[:first]:
                if rests:
                    time.sleep(rest_s)
                reading = None
                with guard(name):
                    reading = _read(calls[name], timer, device, readings[name], turns)
                if reading is None:
                    del readings[name]
                    continue
                readings[name].append(reading)
                rest_s = min(LONGEST_REST_S, _REST_FACTOR * sum(reading.samples_us) / 1e6)
            spent_s, rounds = spent_s + time.monotonic() - started, rounds + 1
            late = spent_s >= settings.max_s
            done = (
                len(timing.samples_us) >= _LEAST_SAMPLES and (late or is_stable(timing, settings))
                for timing in map(merged, readings.values())
            )
            if timer.bare or (rounds >= turns and all(done)):
                break
    return {name: merged(each) for name, each in readings.items()}


def _read(
    call: TimedCall, timer: Timer, device: Device, earlier: list[Timing], turns: int
) -> Timing:
    count = 1
    if not timer.bare:
        call_us = earlier[-1].time_us if earlier else _rough_us(call, device)
        count = max(1, min(_USUAL_SAMPLES // turns, int(_BURST_US / max(call_us, 1))))
    reading = timer.read(call, count)
    state = device.state()
    return dataclasses.replace(reading, states=(state,) if state else ())


def _rough_us(call: TimedCall, device: Device) -> float:
    """Returns a rough time of the call, from a second call if the first was short.

    The first call lets the allocator take its memory, and finds the host's caches cold.
    """
    first_us = device.elapsed_us(call)
    return first_us if first_us > _BURST_US else device.elapsed_us(call)


def is_stable(timing: Timing, settings: TimerSettings) -> bool:
    noise = median_noise(timing.samples_us)
    enough = len(timing.samples_us) >= settings.min_samples
    wanted = max(settings.stable_pct / 100, _FINEST_US / timing.time_us)
    return enough and noise is not None and noise <= wanted


def merged(readings: list[Timing]) -> Timing:
    """Returns one Timing with every sample, and the kernels of the most typical reading."""
    typical_us = statistics.median_low(reading.time_us for reading in readings)
    return dataclasses.replace(
        next(reading for reading in readings if reading.time_us == typical_us),
        samples_us=tuple(us for reading in readings for us in reading.samples_us),
        busy_us=tuple(us for reading in readings for us in reading.busy_us),
        states=tuple(state for reading in readings for state in reading.states),
        is_queued=all(reading.is_queued for reading in readings),
    )


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Keeps the garbage collector off the objects that exist already.

    A full collection over torch's heap takes a tenth of a second. Young ones still run.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
