"""Counts a task's reference as it is written, and in the cheapest order that is found."""

import dataclasses
from dataclasses import dataclass

import torch

from harness.core.figures import prefixed
from harness.core.work import Waste, Work
from harness.engine.graph.counting import Count, count_version, version_of
from harness.engine.graph.obstacles import contained
from harness.engine.graph.planning import is_lower, plans_of
from harness.engine.graph.versions import Version
from harness.engine.graph.waste import place_of, waste_in
from harness.engine.placing import placed_on
from harness.engine.tasks.task import Task
from harness.engine.tensors import Inputs


@dataclass(frozen=True)
class Counted:
    written: Count
    least: Count  # the same, unless a plan's floor is clearly lower
    version: Version | None = None  # that `least` counts
    fastest: Version | None = None  # a plan that would be timed
    is_too_large: bool = False  # to be planned

    def waste(self, work: Work) -> tuple[Waste, ...]:
        """Returns what is left of it in the floor's graph, and in the one that would be fastest."""
        if self.version is None:
            return ()
        in_floor = (each for each in waste_in(self.version, work) if each.raises_floor)
        fastest = self.fastest or self.version
        return (*in_floor, *(each for each in waste_in(fastest, work) if not each.raises_floor))

    def cheaper_than(self, declared: Work) -> str | None:
        """Says how a plan needs clearly less than the declared work, if one does."""
        least = dataclasses.replace(self.least.work, bytes=declared.bytes)
        if self.least is self.written or not self.version or not is_lower(least, declared):
            return None
        where = place_of(next(reversed(self.version.changed), ""))
        amounts = f"{prefixed(least.flops, 'FLOP')} and not {prefixed(declared.flops, 'FLOP')}"
        return f"{where} has a cheaper order, which takes {amounts}"


def plain_count(task: Task, inputs: Inputs, has_tf32: bool) -> Counted:
    version = version_of(task.reference, inputs, has_tf32, task.backward is not None)
    count = count_version(version, task.backward is not None)
    return Counted(count, count, version)


def counted_with_plans(plain: Counted, task: Task, inputs: Inputs, device: torch.device) -> Counted:
    """Adds the plans. A gradient's least work is that of the gradient of its forward plan."""
    if plain.version is None:
        return plain
    written, has_tf32, backward = plain.written, plain.version.has_tf32, task.backward
    forward = plain.version
    if backward:
        forward = version_of(backward.forward.reference, backward.forward_inputs(inputs), has_tf32)
    with placed_on(device):
        forward_count = count_version(forward) if backward else written
    plans = plans_of(forward, forward_count)
    least, version = plans.count, plans.least
    if backward and version and version.program:
        run, changed, least = (
            version.called_with_inputs(version.program.function()),
            version.changed,
            None,
        )
        with contained(forward.faults, "counting a plan's gradient"):
            version = version_of(lambda *e: backward.after(run, e)(), inputs, has_tf32, True)
            version.changed, least = changed, count_version(version, backward=True)
        least = least if least and is_lower(least.work, written.work) else None
    if faults := tuple(each for each in forward.faults or () if each not in written.doubts):
        written = dataclasses.replace(written, doubts=written.doubts + faults)
    if least is None:
        least, version = written, plain.version
    return Counted(written, least, version, None if backward else plans.fastest, plans.is_too_large)
