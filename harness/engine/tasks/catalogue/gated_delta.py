"""The gated delta rule: linear attention whose state decays, and is corrected by each token.

From a state S of zeros, each token does S ← exp(g)·S, then S ← S + β·k·(v − Sᵀk)ᵀ, and gives
Sᵀq / √head_dim. The reference takes 64 tokens at a step, since a compiler would unroll a loop over
all of them. Queries and keys have length 1, and g is in fp32.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = {"batch": 16, "seq": 2048, "heads": 32, "head_dim": 128}
CPU_SHAPE = {"batch": 2, "seq": 256, "heads": 8}
DTYPES = ("fp32", "bf16", "fp16")
GRADIENTS = ()
_CHUNK = 64


def make_inputs(
    batch: int, seq: int, heads: int, head_dim: int, *, dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    q, k, v = (torch.randn(batch, seq, heads, head_dim, dtype=dtype, device=device) for _ in "qkv")
    # A token is felt for about twenty steps, and so across the bounds of chunks.
    g = -0.1 * torch.rand(batch, seq, heads, device=device)
    beta = torch.rand(batch, seq, heads, dtype=dtype, device=device)
    return [F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, g, beta]


def reference(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    state = q.new_zeros(len(q), q.shape[2], q.shape[3], q.shape[3], dtype=wide)
    every = (q, k, v, g[..., None], beta[..., None])
    scale, answers = q.shape[-1] ** -0.5, []
    chunks = (each.transpose(1, 2).to(wide).split(_CHUNK, 2) for each in every)
    for queries, keys, values, gates, betas in zip(*chunks, strict=True):
        since_start = gates.cumsum(2)
        between = (since_start - since_start.mT).tril().exp().tril()
        # Each token's correction depends on the earlier ones', which is a triangular system.
        system = betas * (keys @ keys.mT) * between
        unexplained = betas * (values - since_start.exp() * (keys @ state))
        corrections = torch.linalg.solve_triangular(
            system, unexplained, upper=False, unitriangular=True
        )
        within = (queries @ keys.mT * between) @ corrections
        answers.append((since_start.exp() * (queries @ state) + within) * scale)
        whole = since_start[:, :, -1:]
        state = whole.exp() * state + (keys * (whole - since_start).exp()).mT @ corrections
    return torch.cat(answers, 2).transpose(1, 2).to(dtype).contiguous()


def slices(*inputs: Tensor) -> Iterator[tuple[slice, Any]]:
    step = max(1, 2**24 // inputs[0][0].numel())
    for start in range(0, len(inputs[0]), step):
        some = slice(start, start + step)
        yield some, tuple(each[some] for each in inputs)


def work(batch: int, seq: int, heads: int, head_dim: int, *, dtype: torch.dtype) -> dict[str, int]:
    """Of the rule itself: three products with the state. Working in chunks takes more."""
    steps = batch * seq * heads
    return {
        "matrix_flops": 6 * head_dim**2 * steps,
        "vector_flops": 3 * head_dim * steps,
        "bytes": steps * ((4 * head_dim + 1) * dtype.itemsize + torch.float32.itemsize),
    }
