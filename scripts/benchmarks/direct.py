"""Built-in tasks as each library's manual would have them called, with no adapter between."""

import functools

import torch
from torch import Tensor

PAGE = 64


@functools.cache
def _latent_plan(batch: int, heads: int, length: int, latent: int, rope: int) -> object:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    wrapper = BatchMLAPagedAttentionWrapper(torch.empty(2**27, dtype=torch.uint8, device="cuda"))
    counting = functools.partial(torch.arange, dtype=torch.int32, device="cuda")
    pages, lengths = length // PAGE, torch.full((batch,), length, dtype=torch.int32)
    bounds = counting(batch + 1), counting(batch + 1) * pages, counting(batch * pages), lengths
    dtypes = torch.bfloat16, torch.bfloat16
    wrapper.plan(*bounds, heads, latent, rope, PAGE, False, (latent + rope) ** -0.5, *dtypes)
    return wrapper


def flashinfer(q: Tensor, cache: Tensor, latent: int) -> Tensor:
    wrapper = _latent_plan(*q.shape[:2], cache.shape[1], latent, q.shape[2] - latent)
    pages = cache.view(-1, PAGE, cache.shape[2])
    return wrapper.run(q[..., :latent], q[..., latent:], pages[..., :latent], pages[..., latent:])


@functools.cache
def _gates_last(up: Tensor) -> Tensor:
    """Reorders the weights as FlashInfer wants them, which a server does as it loads them."""
    return torch.cat(up.chunk(2, 1)[::-1], 1)


def fused_moe(x: Tensor, router: Tensor, up: Tensor, down: Tensor, k: int) -> Tensor:
    """Calls FlashInfer's fused experts, which have no adapter. Its first call tunes them."""
    from flashinfer import autotune, cutlass_fused_moe

    scores, chosen = torch.mm(x, router.T, out_dtype=torch.float32).topk(k)
    routed, out = (x, chosen.int(), scores.softmax(-1)), torch.empty_like(x)
    with autotune(not _gates_last.cache_info().currsize, tuning_buckets=(len(x),)):
        cutlass_fused_moe(*routed, _gates_last(up), down, x.dtype, [], output=out)
    return out


def flash_attn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    from flash_attn.cute import flash_attn_func

    by_token = (each.transpose(1, 2) for each in (q, k, v))
    return flash_attn_func(*by_token, causal=causal)[0].transpose(1, 2)


def liger(gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


def quack(x: Tensor) -> Tensor:
    from quack import softmax

    return softmax(x)


def fla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(q, k, v, g, beta)[0]


def cut_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(x, weight, targets, reduction="none").to(x.dtype)
