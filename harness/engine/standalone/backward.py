"""Times a gradient in an extracted file.

Only such a file gets this code, since a task whose text takes a gradient is run with autograd on.
"""

from collections.abc import Callable
from typing import Any

import torch


def _backward_pass(function: Callable[..., Any], *inputs: Any) -> Callable[[], Any]:
    """Runs the forward pass, and returns a call of the backward pass alone."""
    from torch._functorch import config

    own, leaves = list(inputs), []
    for at in globals().get("GRADIENTS") or range(len(own)):
        if isinstance(own[at], torch.nn.Module):
            leaves += [each for each in own[at].parameters() if each.requires_grad]
        elif torch.is_tensor(own[at]) and own[at].is_floating_point() and own[at].itemsize > 1:
            own[at] = own[at].detach().requires_grad_()
            leaves.append(own[at])
    config.donated_buffer = False
    with torch.enable_grad():
        outputs = function(*own)
    outputs = [outputs] if torch.is_tensor(outputs) else outputs
    heads = [each for each in outputs if each.requires_grad]
    given = [torch.randn_like(each) for each in heads]
    return lambda: torch.autograd.grad(heads, leaves, given, retain_graph=True, allow_unused=True)
