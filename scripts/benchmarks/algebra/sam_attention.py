"""Global attention with relative positions by row and column, as in Segment Anything's encoder."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

SHAPE = {"batch": 4, "heads": 12, "side": 64, "dim": 64}
CPU_SHAPE = {"batch": 1, "heads": 2, "side": 16, "dim": 16}
_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def make_inputs(batch, heads, side, dim, *, dtype, device):
    def normal(*size):
        return torch.randn(*size, dtype=dtype, device=device)

    q, k, v = (normal(batch * heads, side * side, dim) for _ in range(3))
    return q, k, v, *(normal(2 * side - 1, dim) / (2 * dim**0.5) for _ in range(2))


def _position_terms(q, row_table, column_table):
    """Returns each query's score for each row of keys, and for each column."""
    side = (len(row_table) + 1) // 2
    places = torch.arange(side, device=q.device)
    offsets, grid = places[:, None] - places[None, :] + side - 1, q.unflatten(1, (side, side))
    by_row = torch.einsum("byxc,ykc->byxk", grid, row_table[offsets])
    return by_row, torch.einsum("byxc,xkc->byxk", grid, column_table[offsets])


def reference(q, k, v, row_table, column_table):
    scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-2, -1)
    by_row, by_column = _position_terms(q, row_table, column_table)
    on_grid = scores.view(*by_row.shape, -1) + by_row[..., :, None] + by_column[..., None, :]
    return on_grid.view(scores.shape).softmax(dim=-1) @ v


@torch.compile(dynamic=False)
def _lengthened(q, k, v, row_table, column_table):
    # The position terms become further features of the queries, and meet one-hot ones of the keys.
    terms = [each.flatten(1, 2) for each in _position_terms(q, row_table, column_table)]
    side, dim = terms[0].shape[-1], q.shape[-1]
    key, places = torch.arange(side * side, device=q.device), torch.arange(side, device=q.device)
    marks = [(at[:, None] == places).to(k.dtype) for at in (key // side, key % side)]
    keys = torch.cat((k, *(each.expand(len(k), -1, -1) for each in marks)), dim=-1)
    # CuDNN has a kernel for keys of 192 with values of 128.
    return torch.cat((q * dim**-0.5, *terms), dim=-1), keys, F.pad(v, (0, dim))


def standard(q, k, v, row_table, column_table):
    operands = (each.contiguous()[None] for each in _lengthened(q, k, v, row_table, column_table))
    with sdpa_kernel(_BACKENDS, set_priority=True):
        out = F.scaled_dot_product_attention(*operands, scale=1.0)
    return out[0, ..., : v.shape[-1]].contiguous()
