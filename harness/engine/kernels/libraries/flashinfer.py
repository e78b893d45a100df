"""FlashInfer: attention on paged and packed caches, top-k, sampling and the gated delta rule."""

import importlib
from typing import Any

import torch
from torch import Tensor

from harness.engine.graph.patterns._operation import HALVES, OperationKernel
from harness.engine.graph.patterns.attention.batches import Attend, AttentionKernel, Batch
from harness.engine.kernels.libraries import Library, card_major

_WORKSPACE_BYTES = 256 * 2**20  # for the partial results of split sequences
_WIDTHS = ((64, 64), (128, 128), (256, 256))
_RAGGED_WIDTHS = (*_WIDTHS, (192, 128))
_LATENT_WIDTHS = (576, 512)
_DELTA_WIDTH = 128


def _flashinfer() -> Any:
    return importlib.import_module("flashinfer")


def _fits(batch: Batch) -> bool:
    left, right = batch.window
    if batch.dtype not in HALVES or right not in (None, 0):
        return False
    if batch.is_latent and batch.widths == _LATENT_WIDTHS:
        return batch.key_heads == 1 and left is None and not batch.cap
    return batch.widths in (_RAGGED_WIDTHS if _is_ragged(batch) else _WIDTHS)


def _is_ragged(batch: Batch) -> bool:
    return batch.is_packed and not batch.is_decoding


def _plan(batch: Batch, device: torch.device) -> Attend:
    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    if batch.widths == _LATENT_WIDTHS:
        return _latent(batch, workspace)
    library, (left, right), pages = _flashinfer(), batch.window, batch.pages.to(device)
    last_page = batch.lengths - (batch.page_starts.diff() - 1).clamp(min=0) * batch.page
    sizes = batch.heads, batch.key_heads, batch.widths[0]
    options = {
        "window_left": -1 if left is None else left,
        "logits_soft_cap": batch.cap,
        "sm_scale": batch.scale,
        "q_data_type": batch.dtype,
        "kv_data_type": batch.dtype,
    }
    is_ragged, causal = _is_ragged(batch), right == 0
    if is_ragged:
        wrapper = library.BatchPrefillWithRaggedKVCacheWrapper(workspace)
        starts = batch.query_starts, batch.page_starts * batch.page
        wrapper.plan(*starts, *sizes, batch.widths[1], causal=causal, **options)
    elif batch.is_decoding:
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        wrapper.plan(batch.page_starts, pages, last_page, *sizes, batch.page, **options)
    else:
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace)
        starts = batch.query_starts, batch.page_starts
        wrapper.plan(*starts, pages, last_page, *sizes, batch.page, causal=causal, **options)

    def attend(queries: list[Tensor], keys: list[Tensor], values: Tensor) -> tuple[Tensor, Any]:
        q, k, v = (_rows_whole(each) for each in (_joined(queries), _joined(keys), values))
        q = q.flatten(0, -3)
        cache = (k.flatten(0, 1), v.flatten(0, 1)) if is_ragged else ((k, v),)
        # Its own output would be filled with zeros first.
        out = q.new_empty(*q.shape[:2], v.shape[-1])
        results = wrapper.run(q, *cache, out=out, return_lse=batch.wants_lse)
        return out, results[1] if batch.wants_lse else None

    return attend


def _latent(batch: Batch, workspace: Tensor) -> Attend:
    whole, latent = batch.widths
    wrapper = _flashinfer().mla.BatchMLAPagedAttentionWrapper(workspace)
    bounds = batch.query_starts, batch.page_starts, batch.pages, batch.lengths
    sizes = batch.heads, latent, whole - latent, batch.page
    wrapper.plan(*bounds, *sizes, batch.window[1] == 0, batch.scale, batch.dtype, batch.dtype)

    def parts(given: list[Tensor]) -> list[Tensor]:
        is_split = [each.shape[-1] for each in given] == [latent, whole - latent]
        return list(map(_rows_whole, given if is_split else _joined(given).split(latent, -1)))

    def attend(queries: list[Tensor], keys: list[Tensor], values: Tensor) -> tuple[Tensor, Any]:
        q = [each.flatten(0, -3) for each in parts(queries)]
        cache, out = [each[:, :, 0] for each in parts(keys)], q[0].new_empty(q[0].shape)
        results = wrapper.run(*q, *cache, out=out, return_lse=batch.wants_lse)
        return out, results[1] if batch.wants_lse else None

    return attend


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _rows_whole(tensor: Tensor) -> Tensor:
    """Returns it with a last stride of 1, which the kernels need and do not check."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Any:
    return _flashinfer().rmsnorm(x.contiguous(), weight, eps)


def _topk(x: Tensor, k: int) -> Any:
    return _flashinfer().top_k(x.contiguous(), k, sorted=True)


def _top_p(rows: Tensor, p: Tensor | float, is_logits: bool) -> Any:
    shares = rows.softmax(-1, dtype=torch.float32) if is_logits else rows.contiguous()
    return _flashinfer().sampling.top_p_sampling_from_probs(shares, p)


def _gated_delta(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, state: Tensor | None
) -> Any:
    # It takes sequences packed, the decay itself and not its log, and each state transposed.
    packed = (each.flatten(0, 1).contiguous() for each in (q, k, v, g.float().exp(), beta.float()))
    out, last = _flashinfer().chunk_gated_delta_rule(
        *packed,
        scale=scale,
        initial_state=None if state is None else state.float().mT.contiguous(),
        output_final_state=True,
        cu_seqlens=torch.arange(0, len(q) * q.shape[1] + 1, q.shape[1], device=q.device),
    )
    return out.view(v.shape), last.mT


def _fits_gated_delta(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> bool:
    return card_major() in (9, 10, 12) and q.shape[-1] == v.shape[-1] == _DELTA_WIDTH


LIBRARY = Library(
    package="flashinfer-python",
    module="flashinfer",
    capabilities=range(8, 13),
    kernels={
        "attention": AttentionKernel(_fits, _plan, is_base_two=True),
        "rms_norm": OperationKernel(
            _rms_norm,
            lambda x, weight, eps: weight is not None and weight.dtype == x.dtype,
            HALVES,
            has_gradient=False,
        ),
        "topk": OperationKernel(_topk, has_gradient=False),
        "top_p": OperationKernel(_top_p, has_gradient=False),
        "gated_delta": OperationKernel(_gated_delta, _fits_gated_delta, HALVES, has_gradient=False),
    },
    untimed="its plan() for these lengths and pages",
    unused={
        "experts": ("cutlass_fused_moe", range(9, 13)),
        "attention": ("trtllm", range(10, 11)),  # its wrappers fall back to fa2 there
    },
)
