"""Describes tensors that no task file made."""

import torch


def shape_of(tensors: list[torch.Tensor]) -> dict[str, str]:
    return {f"x{at}": "x".join(map(str, e.shape)) or "1" for at, e in enumerate(tensors[:8])}
