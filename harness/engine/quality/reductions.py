"""Finds matrix work that a kernel could leave out and still pass."""

from collections.abc import Callable
from typing import Any

from harness.engine.graph.counting import count_version, version_of
from harness.engine.graph.planning import plans_of
from harness.engine.graph.steps import steps_behind
from harness.engine.graph.waste import place_of
from harness.engine.tensors import Inputs

_LEAST_SHARE = 0.2  # of the matrix FLOPs


def reducible_work(reference: Callable[..., Any], inputs: Inputs) -> str | None:
    """Says which matrix work no output needs, or a cheaper order does without."""
    version = version_of(reference, inputs, has_tf32=False)
    graph = version.graph
    total = sum(step.matrix_flops for step in graph.steps)
    if not total or graph.obstacles:
        return None
    needed = {*graph.live_steps(), *steps_behind(graph.host_reads)}
    unused = [step for step in graph.steps if step.matrix_flops and step not in needed]
    if sum(step.matrix_flops for step in unused) >= _LEAST_SHARE * total:
        return f"no output depends on the product in {place_of(unused[0].line)}"
    written = count_version(version)
    plans = plans_of(version, written)
    if not (plans.least and plans.count):
        return None
    before, after = (sum(each.work.matrix_flops.values()) for each in (written, plans.count))
    if after > (1 - _LEAST_SHARE) * before:
        return None
    where = place_of(plans.least.changed[-1])
    return f"another order of {where} leaves out {1 - after / before:.0%} of the matrix work"
