"""The torch.compile backend: puts kernels into a captured graph, and has Inductor do the rest."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from harness.engine import internals
from harness.engine.swapping import operators
from harness.engine.swapping.captured import Captured, Modes, example_of
from harness.engine.swapping.cuda_graphs import with_own_results
from harness.engine.swapping.kernels import Kernel
from harness.engine.swapping.masks import drop_causal_masks
from harness.engine.swapping.placing import sites_in
from harness.engine.swapping.ranked import Ranked
from harness.engine.swapping.sites import Site
from harness.engine.swapping.swaps import Signature, Swap
from harness.engine.swapping.tally import Tally
from harness.system.errors import explain

_NUMBERS = itertools.count()


class Backend:
    """Compiles the graphs of one model. `tallies` has one for each kernel, built or not."""

    def __init__(
        self, regions: list[Ranked], kernels: list[Kernel], tallies: list[Tally], as_graph: bool
    ) -> None:
        self._regions, self._as_graph, self._number = regions, as_graph, next(_NUMBERS)
        self._kernels = {each.region.name: each for each in kernels}
        self.tallies = {each.region: each for each in tallies}
        self.causal_masks = 0  # the attentions that lost one, in the graph that has the most
        self._swaps: dict[str, Swap] = {}

    def __call__(self, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        devices = {each.device.type for each in inputs if isinstance(each, Tensor)}
        device = next(iter(devices - {"cpu"}), "cpu")
        # Each size would be recorded as a CUDA graph of its own, and hold its memory.
        is_fixed = not any(isinstance(example_of(e), torch.SymInt) for e in module.graph.nodes)
        as_graph = self._as_graph and device == "cuda" and is_fixed
        options: dict[str, Any] = {"triton.cudagraphs": True} if as_graph else {}
        self.causal_masks = max(self.causal_masks, drop_causal_masks(module))
        if self._kernels:
            options["fallback_random"] = True  # so that a seed draws what it did
            places = Counter(self._swap_in(module, Modes.current(device), as_graph))
            for name, tally in self.tallies.items():
                tally.places |= Counter({line: n for (r, line), n in places.items() if r == name})
        compiled = internals.inductor(module, inputs, options)
        return with_own_results(compiled) if as_graph else compiled

    def _swap_in(self, module: GraphModule, modes: Modes, as_graph: bool) -> list[tuple[str, str]]:
        """Puts kernels into a graph and its checkpointed parts. Returns each region and line."""
        tallies = {name: self.tallies[name] for name in self._kernels}
        try:
            captured = Captured(module, modes)
            sites = sites_in(captured, self._regions, tallies)
        except Exception as error:  # the graph is as it was, and can still be compiled
            for tally in tallies.values():
                tally.left_alone[f"a graph could not be searched ({explain(error, 200)})"] = None
            return []
        placed = []
        for node in (each for each in captured.nodes if internals.is_checkpoint(each.target)):
            body: Any = node.args[0]
            placed += self._swap_in(getattr(module, body.target), captured.modes[node], as_graph)
        for site in sites:
            if function := self._function_for(site, as_graph):
                site.replace(function)
                placed.append((site.match.region.name, site.line))
        module.graph.lint()
        module.recompile()
        return placed

    def _function_for(self, site: Site, as_graph: bool) -> Callable[..., Any] | None:
        name = site.match.region.name
        kernel, tally, signature = self._kernels[name], self.tallies[name], _signature(site)
        is_trained = any(signature.give_gradients)
        has_own = is_trained and not site.is_overwritten and kernel.has_gradient
        if is_trained and not (has_own or kernel.is_named):
            tally.left_alone["where gradients are needed, it has no backward pass of its own"] = (
                None
            )
            return None
        if not kernel.serves(*_elements(site)):
            tally.left_alone["at some sizes it is not used, since it won at others"] = None
            return None
        nodes = site.original()
        # Inductor's caches hold the key, so it stands for all that the compiled code depends on.
        facts = repr((nodes.code, site.modes, signature, site.match.region.text, kernel.name))
        key = f"{name}-{hashlib.sha256(facts.encode()).hexdigest()[:16]}-{self._number}"
        if site.match.region.takes_a_mask:  # each place is checked for itself
            key += f"-{len(self._swaps)}"
        swap = self._swaps.setdefault(
            key, Swap(kernel, tally, nodes.forward, site.modes, signature)
        )
        if not is_trained:
            return operators.forward_only(key, swap)
        if has_own:
            return operators.with_own_gradient(key, swap, keeps_tape=not as_graph)
        return operators.with_original_gradient(key, swap)


def _signature(site: Site) -> Signature:
    tensors = [each for each in map(example_of, site.inputs) if isinstance(each, Tensor)]
    results = [example_of(same[0]) for same in site.outputs.values()]
    is_on = site.modes.has_gradients
    return Signature(
        tuple(isinstance(each, torch.nn.Parameter) and each.requires_grad for each in tensors),
        tuple(is_on and each.requires_grad for each in tensors),
        tuple(is_on and each.requires_grad for each in results),
        tuple(_order(value.strides) for value in site.outputs),
    )


def _order(strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def _elements(site: Site) -> tuple[Any, int]:
    """Returns the region's size here and as it was ranked, in one unit.

    The first may be a symbol. Comparing it makes Dynamo compile again on the other side.
    """
    value, same = next(iter(site.outputs.items()))
    sink = site.match.region.sinks[-1]
    ranked, found = sink.writes[0].elements, site.match.steps[sink].writes[0].elements
    return example_of(same[0]).numel() * found, value.elements * ranked
