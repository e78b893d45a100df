"""The parts of a graph that one call can replace.

Each module here, unless its name starts with an underscore, defines `find(graph, steps)`, which
gives Patterns among the steps that are still free. Modules with a lower `ORDER` look first.
"""

import importlib
import pkgutil
from collections.abc import Iterable, Iterator

import torch

from harness.engine.graph.layouts import on_one_thread
from harness.engine.graph.obstacles import contained
from harness.engine.graph.patterns._protocol import Pattern as Pattern
from harness.engine.graph.steps import Graph, Step, in_order
from harness.engine.graph.tracing import copied_operand
from harness.engine.internals import without_function_modes

# After the loops and attention, which hold other patterns, and before single products.
_USUAL_ORDER = 50


@on_one_thread()
def find_patterns(graph: Graph, faults: list[str] | None = None) -> list[Pattern]:
    """Returns the graph's patterns in order. Two of different modules share only copies."""
    names = [each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_")]
    modules = {name: importlib.import_module(f"{__name__}.{name}") for name in names}
    patterns: list[Pattern] = []
    taken: set[Step] = set()
    # A step whose gradient is needed belongs to its pattern, even if its own result is not.
    live = graph.live_steps()
    live = in_order([*live, *(e.forward for e in live if e.forward and e.forward.writes)])
    for name in sorted(names, key=lambda name: getattr(modules[name], "ORDER", _USUAL_ORDER)):
        with contained(faults, f"looking for the pattern {name}"), without_function_modes():
            free = [step for step in live if step not in taken]
            patterns += [e for e in modules[name].find(graph, free) if taken.isdisjoint(e.steps)]
        steps = (step for pattern in patterns for step in pattern.steps)
        taken = {step for step in steps if not copied_operand(step, narrows=True)}
    return sorted(patterns, key=lambda pattern: pattern.steps[-1].index)


def with_options(patterns: Iterable[Pattern], device: torch.device) -> Iterator[Pattern]:
    """Yields those that torch has a call for and, in the place of any other, such parts of it."""
    for pattern in patterns:
        yield from [pattern] if pattern.options(device) else with_options(pattern.parts, device)


def kinds_of(patterns: Iterable[Pattern]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(pattern.kind for pattern in patterns))
