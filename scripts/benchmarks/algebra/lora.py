"""A linear layer with a LoRA adapter for each request. B·A comes first, as the paper writes it."""

import torch
import torch.nn.functional as F

SHAPE = {"batch": 16, "seq": 256, "hidden": 4096, "rank": 16, "adapters": 32}
CPU_SHAPE = {"batch": 4, "seq": 16, "hidden": 256, "rank": 8, "adapters": 8}
SCALING = 2.0


def make_inputs(batch, seq, hidden, rank, adapters, *, dtype, device):
    def w(*size):
        return torch.randn(*size, dtype=dtype, device=device) / size[-1] ** 0.5

    x = torch.randn(batch, seq, hidden, dtype=dtype, device=device)
    return (
        x,
        w(hidden, hidden),
        w(adapters, rank, hidden),
        w(adapters, hidden, rank) / 4,
        torch.randint(adapters, (batch,), device=device),
    )


def reference(x, weight, lora_a, lora_b, adapter):
    delta = (lora_b[adapter] @ lora_a[adapter]) * SCALING
    return F.linear(x, weight) + x @ delta.transpose(1, 2)


def standard(x, weight, lora_a, lora_b, adapter):
    return F.linear(x, weight).baddbmm_(x @ lora_a[adapter].mT, lora_b[adapter].mT, alpha=SCALING)
