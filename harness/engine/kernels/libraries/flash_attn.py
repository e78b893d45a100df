"""FlashAttention 4: attention on dense or packed sequences, and its gradient."""

import importlib
from typing import Any

import torch
from torch import Tensor

from harness.engine.graph.patterns._operation import HALVES
from harness.engine.graph.patterns.attention.batches import Attend, AttentionKernel, Batch
from harness.engine.kernels.libraries import Library, card_major

_WIDTHS = (*((width, width) for width in (*range(8, 129, 8), 256)), (192, 128))
_WIDTHS_ON_HOPPER = (*_WIDTHS, *((width, width) for width in range(136, 256, 8)))


def _fits(batch: Batch) -> bool:
    is_band = all(each is None or each >= 0 for each in batch.window)
    widths = _WIDTHS_ON_HOPPER if card_major() == 9 else _WIDTHS
    return batch.dtype in HALVES and batch.is_packed and batch.widths in widths and is_band


def _plan(batch: Batch, device: torch.device) -> Attend:
    library, causal = importlib.import_module("flash_attn.cute"), batch.window == (None, 0)
    options = {
        "softmax_scale": batch.scale,
        "causal": causal,
        "window_size": (None, None) if causal else batch.window,
        "softcap": batch.cap,
        "return_lse": batch.wants_lse,
        "num_splits": 0 if card_major() in (10, 11) else 1,  # 0 lets it choose
    }
    bounds = {
        "cu_seqlens_q": batch.query_starts.to(device),
        "cu_seqlens_k": (batch.page_starts * batch.page).to(device),
        "max_seqlen_q": int(batch.query_starts.diff().max()),
        "max_seqlen_k": int(batch.lengths.max()),
    }

    def attend(queries: list[Tensor], keys: list[Tensor], values: Tensor) -> tuple[Tensor, Any]:
        q, k = (each[0] if len(each) == 1 else torch.cat(each, -1) for each in (queries, keys))
        if q.dim() == 4:
            out, lse = library.flash_attn_func(q, k, values, **options)
        else:
            packed = k.flatten(0, 1), values.flatten(0, 1)
            out, lse = library.flash_attn_varlen_func(q, *packed, **bounds, **options)
        return out, lse.mT if batch.wants_lse else None

    return attend


LIBRARY = Library(
    package="flash-attn-4",
    module="flash_attn.cute",
    capabilities=range(8, 13),
    kernels={"attention": AttentionKernel(_fits, _plan, has_gradient=True)},
    untimed="finding the longest sequence",
)
