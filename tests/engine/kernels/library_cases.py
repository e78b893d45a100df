"""Tasks as their authors spell them: the inputs, the reference, and the operation that each is."""

HEAD = """
import torch.nn.functional as F
del work
DTYPE = "bf16"
def r(*shape): return torch.randn(shape).bfloat16()
def classes(count, *shape): return torch.randint(count, shape)
def unit(*shape): return F.normalize(r(*shape), dim=-1)
def rms(x): return x.float() / (x.float().square().mean(-1, keepdim=True) + 1e-5).sqrt()
def nucleus(probs, p):
    shares, tokens = probs.sort(descending=True)
    kept = shares * (shares.cumsum(-1) - shares < p)
    return tokens.gather(-1, torch.multinomial(kept, 1))
def delta(q, k, v, beta, g, state):
    outputs, state = [], state.clone()
    for t in range(q.shape[2]):
        state = state * g[:, :, t].exp()[..., None, None]
        key = k[:, :, t].float()
        missing = v[:, :, t] - torch.einsum("bhkv,bhk->bhv", state, key)
        state = state + key[..., None] * (missing * beta[:, :, t, None])[..., None, :]
        outputs.append(torch.einsum("bhkv,bhk->bhv", state, q[:, :, t].float()))
    return state, torch.stack(outputs, 2).bfloat16()
"""
CASES = {
    "weight first": (
        "r(512), r(4, 16, 512)",
        "lambda w, x: (w * rms(x)).bfloat16()",
        "rms_norm(eps=1e-05)",
    ),
    "sums first": (
        "r(64, 512), r(512), r(64, 512)",
        "lambda x, w, y: (x + y, (rms(x + y) * w).bfloat16())",
        "add_rms_norm(eps=1e-05)",
    ),
    "two dimensions": (
        "r(64, 4, 128), r(4, 128), r(4, 128)",
        "lambda x, b, w: (F.layer_norm(x.float(), (4, 128), eps=1e-5) * w + b).bfloat16()",
        "layer_norm(eps=1e-05)",
    ),
    "by hand": (
        "(r(4, 16, 1024),)",
        "lambda x: (x.float().exp() / x.float().exp().sum(-1, keepdim=True)).bfloat16()",
        "softmax(x, -1)",
    ),
    "gate second": (
        "r(4, 16, 512), r(4, 16, 512)",
        "lambda up, gate: (up.float() * gate * gate.float().sigmoid()).bfloat16()",
        "swiglu",
    ),
    "a mean": (
        "classes(1024, 4, 16), r(4, 16, 1024)",
        "lambda y, x: -x.float().log_softmax(-1).gather(-1, y[..., None]).mean()",
        "cross_entropy(mean)",
    ),
    "a head": (
        "r(1024, 256) / 16, r(2, 64, 256), classes(1024, 2, 64)",
        "lambda w, x, y: F.cross_entropy((x.float() @ w.float().T).mT, y, reduction='none')",
        "linear_cross_entropy(none)",
    ),
    "a sort": (
        "(r(4, 8, 2048),)",
        "lambda x: x.sort(descending=True).values[..., :7]",
        "topk(7)",
    ),
    "probabilities": (
        "(4 * r(64, 512).float()).softmax(-1), 0.8",
        "nucleus",
        "top_p",
    ),
    "token by token": (
        "unit(1, 2, 96, 128), unit(1, 2, 96, 128), r(1, 2, 96, 128), r(1, 2, 96).sigmoid(), "
        "-torch.rand(1, 2, 96) / 8, torch.randn(1, 2, 128, 128)",
        "delta",
        "gated_delta(scale=1)",
    ),
}
NEAR_MISSES = {
    "one more than the weight": (
        "r(64, 512), r(512)",
        "lambda x, w: (rms(x) * (1 + w)).bfloat16()",
    ),
    "gelu": ("r(64, 512), r(64, 512)", "lambda a, b: F.gelu(a) * b"),
    "the smallest": ("(r(8, 512),)", "lambda x: x.topk(7, largest=False)"),
    "smoothed": (
        "r(64, 16) * 4, classes(16, 64)",
        "lambda x, y: F.cross_entropy(x, y, label_smoothing=0.3, reduction='none')",
    ),
}


def task_text(inputs, reference, *_):
    return f"{HEAD}def make_inputs(n, *, dtype, device): return {inputs}\nreference = {reference}\n"
