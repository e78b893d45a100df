"""Charges each kernel to the operators that were running when it was launched."""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.core.regions import BACKWARD, COLLECTIVE, COMPUTE, COPY
from harness.engine.traces.reading import MODULE, Call, DeviceEvent, HostEvent, Trace

AUTOGRAD = "autograd::engine"
_COLLECTIVE = re.compile(
    r"[nr]ccl|cross_device_reduce|all_?(reduce|gather|to_?all)|reduce_?scatter", re.IGNORECASE
)
_TRANSFER = re.compile(r"HtoD|DtoH|PtoP|HtoH|HostToDevice|DeviceToHost")


class Kernel(NamedTuple):
    name: str
    grid: tuple[int, ...] = ()
    kind: str = COMPUTE
    is_in_graph: bool = False


HOST_TIME = Kernel("")  # in a trace without a GPU, an operator's time outside those that it calls


@dataclass(eq=False)
class Node:
    """All the calls of one operator at one shape, from within the same other operators."""

    call: Call
    children: dict[Call, "Node"] = field(default_factory=dict)
    calls: int = 0  # those that led to any work
    modules: Counter[str] = field(default_factory=Counter)
    # The kernels that it launched itself.
    times_us: dict[Kernel, float] = field(default_factory=lambda: defaultdict(float))
    launches: Counter[Kernel] = field(default_factory=Counter)

    def with_all_below(self) -> Iterator["Node"]:
        """Yields it, and each operator within it that led to any work."""
        yield self
        for child in self.children.values():
            yield from child.with_all_below() if child.calls else ()

    @property
    def total_us(self) -> float:
        return sum(sum(each.times_us.values()) for each in self.with_all_below())


@dataclass(eq=False, slots=True)
class _Running:
    """One call of an operator."""

    node: Node
    caller: "_Running | None"
    module: str = ""
    is_counted: bool = False

    def charge(self, kernel: Kernel, time_us: float) -> None:
        self.node.times_us[kernel] += time_us
        self.node.launches[kernel] += 1
        running: _Running | None = self
        while running and not running.is_counted:
            running.is_counted = True
            running.node.calls += 1
            running.node.modules[running.module] += 1
            running = running.caller


def call_tree(trace: Trace) -> Node:
    """Returns the root, which has the collectives, the transfers and the kernels of no operator."""
    tree = _Tree(trace)
    for events in trace.host.values():
        tree.add_thread(events)
    for event in trace.device:
        tree.add_kernel(event)
    return tree.root.node


def busy_and_span_us(trace: Trace) -> tuple[float, float]:
    """Returns how long any kernel ran, and the time from the first one's start to the last's end.

    Both are sums over the devices. Without a device they are of the host's operators.
    """
    lanes: dict[Any, list[Any]] = defaultdict(list)
    for event in trace.device:
        lanes[event.device].append(event)
    if not lanes:
        lanes[None] = [each for events in trace.host.values() for each in events]
    times = [_covered_us(lane) for lane in lanes.values()]
    return sum(busy_us for busy_us, _ in times), sum(span_us for _, span_us in times)


def _covered_us(events: Iterable[DeviceEvent | HostEvent]) -> tuple[float, float]:
    ordered = sorted(events, key=lambda each: each.start_us)
    busy_us, end_us = 0.0, 0.0
    for event in ordered:
        start_us = event.start_us - ordered[0].start_us
        busy_us += max(0, start_us + event.duration_us - max(start_us, end_us))
        end_us = max(end_us, start_us + event.duration_us)
    return busy_us, end_us


class _Tree:
    def __init__(self, trace: Trace) -> None:
        self._trace, self.root = trace, _Running(Node(Call("")), None)
        self._by_launch: dict[int | None, _Running] = {}
        self._by_id: dict[int | None, _Running] = {}
        self._types: dict[int, str] = {}  # of the latest tensor with each number of elements

    def add_thread(self, events: list[HostEvent]) -> None:
        events.sort(key=lambda each: (each.start_us, -each.duration_us, each.call is None))
        stack = [(float("inf"), self.root, "")]  # with when each ends, and the module that runs
        own_us: dict[_Running, float] = {}
        for event in events:
            # Times are rounded, so an event's middle says best what it lies in.
            while stack[-1][0] <= event.start_us + event.duration_us / 2:
                stack.pop()
            _, running, module = stack[-1]
            if event.call is None:
                self._by_launch[event.link] = running
                continue
            if event.call.name.startswith(MODULE):
                module = re.sub(r"_\d+$", "", event.call.name.removeprefix(MODULE))
            else:
                module = BACKWARD.strip() if event.call.name.startswith(AUTOGRAD) else module
                caller, call = running, self._typed(event.call)
                node = caller.node.children.get(call) or Node(call)
                running = _Running(caller.node.children.setdefault(call, node), caller, module)
                self._by_id[event.link] = running
                if not self._trace.device:
                    own_us[running] = event.duration_us
                    own_us[caller] = own_us.get(caller, 0) - event.duration_us
            stack.append((event.start_us + event.duration_us, running, module))
        for running, time_us in own_us.items():
            if running is not self.root:
                running.charge(HOST_TIME, max(0, time_us))

    def _typed(self, call: Call) -> Call:
        """Gives a list of tensors the type of the latest tensor of such a size, as in `float[]`.

        The profiler notes none for a list.
        """
        if "TensorList" not in call.types:
            self._types |= _types_by_count(call)
            return call

        def typed(sizes: Any, name: str) -> str:
            counts = map(math.prod, sizes) if name == "TensorList" else ()
            known = [self._types[each] for each in counts if each in self._types]
            return f"{known[0]}[]" if known else name

        return call._replace(types=tuple(map(typed, call.sizes, call.types)))

    def add_kernel(self, event: DeviceEvent) -> None:
        running = self._by_launch.get(event.correlation) if event.correlation else None
        if running in (None, self.root) and event.operator:
            running = self._by_id.get(event.operator)
        running = running or self.root
        is_in_graph, kind = event.correlation in self._trace.graph_launches, COMPUTE
        if _COLLECTIVE.search(event.name.partition("<")[0]):
            kind = COLLECTIVE
        elif _TRANSFER.search(event.name) and event.name.startswith(("Memcpy", "Copy")):
            kind = COPY
        owner = self.root if is_in_graph or kind != COMPUTE else running
        owner.charge(Kernel(event.name, event.grid, kind, is_in_graph), event.duration_us)


@functools.lru_cache(maxsize=2**14)
def _types_by_count(call: Call) -> dict[int, str]:
    tensors = zip(call.sizes, call.types, strict=False)
    return {math.prod(sizes): name for sizes, name in tensors if sizes and type(sizes[0]) is int}
