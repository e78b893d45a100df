"""Classifies queries by their distance from each class's mean, as in prototypical-networks."""

import torch
import torch.nn.functional as F

SHAPE = {"queries": 32768, "classes": 1000, "shots": 5, "dim": 64}
CPU_SHAPE = {"queries": 256, "classes": 64, "shots": 5, "dim": 64}


def make_inputs(queries, classes, shots, dim, *, dtype, device):
    centres = torch.randn(classes, 1, dim, dtype=dtype, device=device)
    support = centres + torch.randn(classes, shots, dim, dtype=dtype, device=device) / 2
    own = centres[torch.randint(classes, (queries,), device=device), 0]
    return own + torch.randn(queries, dim, dtype=dtype, device=device) / 2, support


def reference(queries, support):
    prototypes = support.mean(1)
    size = len(queries), *prototypes.shape
    gaps = queries.unsqueeze(1).expand(size) - prototypes.unsqueeze(0).expand(size)
    return F.log_softmax(-torch.pow(gaps, 2).sum(2), dim=1)


@torch.compile(dynamic=False)
def _fast(queries, support):
    # The square is expanded. A query's own length is the same for all classes, and drops out.
    prototypes = support.mean(1)
    logits = 2 * (queries @ prototypes.T).float() - prototypes.float().square().sum(1)
    return logits.log_softmax(1).to(queries.dtype)


def standard(*inputs):
    return _fast(*inputs)
