"""Decides which region has which steps of a captured graph."""

from collections.abc import Mapping

from torch import Tensor
from torch.fx import Node

from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.steps import Step
from harness.engine.swapping.adapters import adapter_text
from harness.engine.swapping.captured import Captured, example_of, line_of
from harness.engine.swapping.matching import Match, Search
from harness.engine.swapping.ranked import Ranked
from harness.engine.swapping.sites import Site
from harness.engine.swapping.tally import Tally
from harness.system.errors import explain


def sites_in(captured: Captured, regions: list[Ranked], tallies: Mapping[str, Tally]) -> list[Site]:
    """Returns the places of the regions that have a tally, and notes there why others fail.

    Regions without a kernel compete too, or the kernel for a lone product would be put into every
    fused region that has a product.
    """
    matches = _matches(captured, regions, tallies)
    matches.sort(
        key=lambda e: (e.region.precedence, -e.other_sizes, e.region.name in tallies), reverse=True
    )
    sites, taken, claimed = [], set[Step](), set[Node]()
    for match in matches:
        if not taken.isdisjoint(match.steps.values()):
            continue
        taken.update(match.steps.values())
        if tally := tallies.get(match.region.name):
            try:
                site = _site(captured, match)
                if not claimed.isdisjoint(site.claimed):
                    raise Mismatch("another kernel runs in the middle of it")
            except Mismatch as why:
                line = line_of(captured.owners[match.steps[match.region.sinks[-1]]])
                tally.left_alone[f"at {line}, {why}"] = None
                continue
            claimed |= site.claimed
            sites.append(site)
    return sites


def _matches(
    captured: Captured, regions: list[Ranked], tallies: Mapping[str, Tally]
) -> list[Match]:
    matches, weights = [], captured.weights
    for region in regions:
        search, tally = Search(region, captured.graph, weights), tallies.get(region.name)
        try:
            _ = region.graph
        except Exception as error:  # as for a loop over experts, whose sizes depend on data
            if tally:
                tally.left_alone[
                    f"its steps are not known without data ({explain(error, 200)})"
                ] = None
            continue
        found = [
            e
            for e in search.matches()
            if not any(captured.owners[step] in captured.opaque for step in e.steps.values())
        ]
        matches += found
        if not tally:
            continue
        if found:
            tally.nearest = len(region.graph.steps) + 1, "its steps are part of another region"
        elif miss := search.nearest:
            why = f"the nearest is at {line_of(captured.owners[miss.step])}, where {miss.why}"
            tally.nearest = max(tally.nearest, (miss.agreed, why))
    return matches


def _site(captured: Captured, match: Match) -> Site:
    """Returns the match's site, if an adapter can be written for it."""
    site = Site(captured, match)
    tensors = [node for node in site.inputs if isinstance(example_of(node), Tensor)]
    inputs = [captured.views[node][0].value for node in tensors]
    adapter_text(captured.graph, match, site.steps, inputs, list(site.outputs))
    return site
