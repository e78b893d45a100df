"""One decoding step of latent attention, spelled as in transformers' DeepSeek-V3."""

import torch
import torch.nn.functional as F

SHAPE = {"batch": 32, "seq": 2048, "heads": 64, "latent": 512}
CPU_SHAPE = {"batch": 2, "seq": 128, "heads": 4, "latent": 64}
PLAIN, ROTARY, VALUE = 128, 64, 128
SCALE = (PLAIN + ROTARY) ** -0.5


def make_inputs(batch, seq, heads, latent, *, dtype, device):
    q = torch.randn(batch, heads, 1, PLAIN + ROTARY, dtype=dtype, device=device)
    cache = torch.randn(batch, seq, latent + ROTARY, dtype=dtype, device=device)
    up = torch.randn(heads * (PLAIN + VALUE), latent, dtype=dtype, device=device) / latent**0.5
    return q, cache, up


def reference(q, cache, up):
    batch, seq, _ = cache.shape
    latents, rotary = cache.split([up.shape[1], ROTARY], dim=-1)
    expanded = F.linear(latents, up).view(batch, seq, -1, PLAIN + VALUE).transpose(1, 2)
    plain, values = expanded.split([PLAIN, VALUE], dim=-1)
    keys = torch.cat((plain, rotary.unsqueeze(1).expand(*plain.shape[:-1], -1)), dim=-1)
    scores = torch.matmul(q, keys.transpose(2, 3)) * SCALE
    weights = F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
    return torch.matmul(weights, values).transpose(1, 2).contiguous()


@torch.compile(dynamic=False)
def _fast(q, cache, up):
    # The projection moves to the query and to the output, so all heads read the cache as it is.
    q, latent = q[:, :, 0], up.shape[1]
    to_keys, to_values = up.view(q.shape[1], -1, latent).split([PLAIN, VALUE], dim=1)
    absorbed = (q[..., :PLAIN].transpose(0, 1) @ to_keys).transpose(0, 1)
    scores = torch.cat((absorbed, q[..., PLAIN:]), dim=-1) @ cache.mT
    mixed = (scores.float() * SCALE).softmax(-1).to(q.dtype) @ cache[..., :latent]
    return (mixed.transpose(0, 1) @ to_values.mT).transpose(0, 1).contiguous()[:, None]


def standard(*inputs):
    return _fast(*inputs)
