"""Gives attention `is_causal` in the place of a dense mask that hides just the later keys.

Eager code often looks at its mask on the host, and passes none. Under torch.compile it cannot, so
transformers builds the mask, and attention can skip nothing.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from harness.engine import internals
from harness.engine.swapping.captured import example_of, result_of

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_LEAST_LENGTH = 16  # a shorter mask costs nothing, and may be causal by chance


def drop_causal_masks(module: GraphModule, causal: Collection[Node] = ()) -> int:
    """Changes the graph and its checkpointed parts, and returns how many attentions it changed.

    `causal` are those of its inputs that are known to be such masks.
    """
    known, count = dict.fromkeys(causal, True), 0

    def is_causal(mask: Any) -> bool:
        if isinstance(mask, Node) and mask not in known:
            known[mask] = _is_causal(mask)
        return isinstance(mask, Node) and known[mask]

    for node in module.graph.nodes:
        if internals.is_checkpoint(node.target):
            body = getattr(module, node.args[0].target)
            pairs = zip(body.graph.find_nodes(op="placeholder"), node.args[1:], strict=True)
            count += drop_causal_masks(body, [inner for inner, outer in pairs if is_causal(outer)])
        elif node.target is torch.nn.functional.scaled_dot_product_attention:
            given = dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)
            if is_causal(given.get("attn_mask")) and _covers_the_scores(given):
                node.args, node.kwargs = (), given | {"attn_mask": None, "is_causal": True}
                count += 1
    module.recompile()
    return count


def _covers_the_scores(given: dict[str, Any]) -> bool:
    """Returns whether the mask adds no dimension to the result by being broadcast."""
    mask, query = (example_of(given[name]) for name in ("attn_mask", "query"))
    sizes = zip(reversed(mask.shape[:-1]), reversed(query.shape[:-1]), strict=False)
    return mask.dim() <= query.dim() and all(
        internals.value_now(a) in (1, internals.value_now(b)) for a, b in sizes
    )


def _is_causal(mask: Node) -> bool:
    """Returns whether the node is causal in every call of its graph."""
    example = example_of(mask)
    if not isinstance(example, Tensor) or example.dim() < 2:
        return False
    nodes = _made_from_nothing(mask)
    sizes = [node for node in nodes if isinstance(example_of(node), torch.SymInt)]
    if not nodes or (sizes and not all(map(_keeps_indices, set(nodes) - set(sizes)))):
        return False
    values = {node: internals.value_now(example_of(node)) for node in sizes}
    if None in values.values():
        return False
    with torch.no_grad(), torch.random.fork_rng([example.device] if example.is_cuda else []):
        for node in (each for each in nodes if each not in values):
            values[node] = result_of(node, values)
    found = values[mask]
    if min(found.shape[-2:]) < _LEAST_LENGTH:
        return False
    seen = torch.ones(found.shape[-2:], dtype=torch.bool, device=found.device).tril()
    if found.dtype == torch.bool:
        return bool((found == seen).all())
    return bool(torch.where(seen, found == 0, found <= torch.finfo(found.dtype).min).all())


def _made_from_nothing(mask: Node) -> list[Node]:
    """Returns the nodes behind it in order, or none if it depends on any tensor from outside."""
    behind, pending = {mask}, [mask]
    while pending:
        node = pending.pop()
        example = example_of(node)
        if isinstance(example, torch.SymInt):
            continue
        is_call = node.op in ("call_function", "call_method") and internals.is_of_torch(node.target)
        # A step that writes to it need not be among those behind it.
        if not (is_call and isinstance(example, Tensor)) or internals.write_count(example):
            return []
        pending += [each for each in node.all_input_nodes if each not in behind]
        behind.update(node.all_input_nodes)
    return [node for node in mask.graph.nodes if node in behind]


def _keeps_indices(node: Node) -> bool:
    """Returns whether it makes plain indices, lays them out anew, or compares two of them.

    A mask of such nodes alone is causal at every length if it is at one.
    """
    if node.target is torch.arange:
        return len(node.args) == 1 and node.kwargs.keys() <= {"device"}
    if node.target is operator.add:
        return bool(node.args[1] == 0)
    if node.target is operator.getitem:
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return all(each in (None, slice(None), Ellipsis) for each in index)
    if node.target in (operator.le, operator.ge):
        return all(isinstance(e, Node) and isinstance(example_of(e), Tensor) for e in node.args)
    return node.target in ("unsqueeze", "expand")
