"""A whole mixture-of-experts layer: a router, each token's `k` SwiGLU experts, and their sum.

The router's weights are a softmax over the chosen experts. `up` holds each expert's gate
projection and then its up projection.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = {"tokens": 4096, "experts": 64, "k": 8, "hidden": 2048, "inner": 1024}
CPU_SHAPE = {"tokens": 512, "experts": 8, "k": 2, "hidden": 512, "inner": 256}
DTYPES = ("fp32", "bf16", "fp16")
GRADIENTS = ()


def make_inputs(
    tokens: int,
    experts: int,
    k: int,
    hidden: int,
    inner: int,
    *,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
    if k > experts:
        raise ValueError(f"k={k} is more than the {experts} experts.")
    sizes = (experts, hidden), (experts, 2 * inner, hidden), (experts, hidden, inner)
    router, up, down = (
        torch.randn(n, dtype=dtype, device=device).mul_(n[-1] ** -0.5) for n in sizes
    )
    return torch.randn(tokens, hidden, dtype=dtype, device=device), router, up, down, k


def reference(x: Tensor, router: Tensor, up: Tensor, down: Tensor, k: int) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scores, chosen = (wide @ router.to(wide.dtype).T).topk(k)
    weights, out = scores.softmax(-1), torch.zeros_like(wide)
    for expert in range(len(router)):
        rows, slots = torch.where(chosen == expert)
        gate, value = (wide[rows] @ up[expert].to(wide.dtype).T).chunk(2, -1)
        own = (F.silu(gate) * value) @ down[expert].to(wide.dtype).T
        out.index_add_(0, rows, own.to(out.dtype) * weights[rows, slots, None])
    return out.to(x.dtype)


def library(x: Tensor, router: Tensor, up: Tensor, down: Tensor, k: int) -> Tensor:
    scores, chosen = (x.float() @ router.float().T).topk(k)
    experts, order = chosen.flatten().sort()
    every = torch.arange(len(router), device=x.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    gate, value = torch._grouped_mm(x[order // k], up.mT, ends).chunk(2, -1)
    own = torch._grouped_mm(F.silu(gate) * value, down.mT, ends)[order.argsort()]
    return torch.bmm(scores.softmax(-1).to(x.dtype)[:, None], own.unflatten(0, (-1, k)))[:, 0]


def work(
    tokens: int, experts: int, k: int, hidden: int, inner: int, *, dtype: torch.dtype
) -> dict[str, int]:
    # With few tokens, some experts get none. This is how many are expected to get one.
    used = round(experts * (1 - (1 - k / experts) ** tokens))
    return {
        "matrix_flops": 2 * tokens * hidden * (experts + 3 * k * inner),
        "vector_flops": tokens * (experts + k * (5 + 5 * inner + 2 * hidden)),
        "bytes": (2 * tokens + experts + 3 * used * inner) * hidden * dtype.itemsize,
    }
