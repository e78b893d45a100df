"""Decides how many workers are under way on each device at once. Each has a lane."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Iterator, Sequence

from harness.core.device import DeviceInfo
from harness.core.request import Request
from harness.runner.pools import DevicePool, is_projected
from harness.runner.sharing import SharedDevice
from harness.system.errors import BadInput, Failure
from harness.system.host import memory_bytes
from harness.system.observer import Observer

_VARIABLE = "HARNESS_WORKERS"
_MOST_LANES = 8
# Two cores are left for this process and for the worker that is timing.
_SPARE_CORES, _CORES_A_LANE = 2, 2
_BYTES_A_LANE = 6e9  # of the host's, for a worker and its compile pool


@contextlib.contextmanager
def lanes_on(
    pools: Sequence[DevicePool], requests: Sequence[Request], observer: Observer
) -> Iterator[list[DevicePool]]:
    """Yields a pool for each lane of each device. Where points cannot share, a device has one."""
    count = min(_lanes_a_device(len(pools)), -(-len(requests) // len(pools)))
    with contextlib.ExitStack() as stack:
        if sum(bool(each.candidate.name) for each in requests) > len(pools):
            yield [stack.enter_context(pool.standing_by()) for pool in pools]
        elif count > 1 and _can_share(pools, requests, observer):
            own = list(map(copy.copy, pools))
            for pool in own:
                pool.shared = stack.enter_context(contextlib.closing(SharedDevice()))
            yield own * count
        else:
            yield list(pools)


def lanes_for_one_run(request: Request, device: DeviceInfo) -> int:
    """Returns how many workers may compile for a run that has the device to itself."""
    return _lanes_a_device(1) if _is_gpu(device.kind) and request.cache == "warm" else 1


def _lanes_a_device(devices: int) -> int:
    if asked := os.environ.get(_VARIABLE):
        if not (asked.isdecimal() and int(asked)):
            raise BadInput(f"{_VARIABLE} must be a whole number above zero, not {asked!r}.")
        return int(asked)
    by_cores = (len(os.sched_getaffinity(0)) - _SPARE_CORES) // _CORES_A_LANE
    return min(_MOST_LANES, min(by_cores, int(memory_bytes() / _BYTES_A_LANE)) // devices)


def _can_share(
    pools: Sequence[DevicePool], requests: Sequence[Request], observer: Observer
) -> bool:
    """Says whether all points time incumbents by a GPU's own records, in one environment.

    A candidate is not trusted to keep to its turns. Other timers, and the compile times that cold
    caches are asked for, would count the host's other work.
    """
    env = dataclasses.replace(requests[0].env, inductor={})
    for each in requests:
        is_plain = each.timer.name == "trace" and each.cache == "warm" and not each.counters
        if each.candidate.name or not is_plain or dataclasses.replace(each.env, inductor={}) != env:
            return False
    with contextlib.suppress(BadInput, Failure):  # each point will say why
        cards = {repr(each.hardware): each.hardware for each in requests}.values()
        seen = [(e, pool.platform_for(env, e, observer)) for pool in pools for e in cards]
        return all(
            _is_gpu(each.device.kind) and not is_projected(card, each) for card, each in seen
        )
    return False


def _is_gpu(kind: str) -> bool:
    return kind != "cpu"
