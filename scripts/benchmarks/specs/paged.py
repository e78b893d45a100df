"""Decoding from a paged cache, with a table of each sequence's pages."""

import torch
import torch.nn.functional as F

SHAPE = {"batch": 64, "pages": 128, "page": 16, "heads": 32, "kv_heads": 8, "dim": 128}
CPU_SHAPE = {"batch": 3, "pages": 4, "page": 4, "heads": 4, "kv_heads": 2, "dim": 16}


def make_inputs(batch, pages, page, heads, kv_heads, dim, *, dtype, device):
    k, v = (torch.randn(batch * pages, page, kv_heads, dim, dtype=dtype) for _ in range(2))
    table = torch.randperm(batch * pages).view(batch, pages)
    lengths = torch.randint(pages * page // 2, pages * page + 1, (batch,))
    return torch.randn(batch, heads, dim, dtype=dtype), k, v, table, lengths


def reference(q, k_cache, v_cache, table, lengths):
    out = torch.empty_like(q)
    page, group = k_cache.shape[1], q.shape[1] // k_cache.shape[2]
    for i in range(len(q)):
        n = int(lengths[i])
        blocks = table[i, : (n + page - 1) // page]
        k = k_cache[blocks].flatten(0, 1)[:n].repeat_interleave(group, dim=1)
        v = v_cache[blocks].flatten(0, 1)[:n].repeat_interleave(group, dim=1)
        scores = torch.einsum("hd,khd->hk", q[i].float(), k.float()) * q.shape[-1] ** -0.5
        out[i] = torch.einsum("hk,khd->hd", scores.softmax(-1), v.float())
    return out


@torch.compile
def standard(q, k_cache, v_cache, table, lengths):
    k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    live = torch.arange(k.shape[2], device=q.device) < lengths[:, None]
    grouped = q.unflatten(1, (k.shape[1], -1))
    return F.scaled_dot_product_attention(grouped, k, v, live[:, None, None]).flatten(1, 2)
