"""The next token's logits from a GPT's last MLP and its head, as minGPT's sampling gets them."""

import torch
import torch.nn.functional as F

SHAPE = {"batch": 16, "seq": 1024, "hidden": 1600, "vocab": 50257}
CPU_SHAPE = {"batch": 4, "seq": 32, "hidden": 64, "vocab": 1001}
TEMPERATURE = 0.8


def make_inputs(batch, seq, hidden, vocab, *, dtype, device):
    def normal(*size):
        return torch.randn(*size, dtype=dtype, device=device)

    def linear(n, k):
        return normal(n, k) / k**0.5, normal(n) / 10

    norms = [(1 + normal(hidden) / 10, normal(hidden) / 10) for _ in range(2)]
    layers = linear(4 * hidden, hidden), linear(hidden, 4 * hidden)
    return normal(batch, seq, hidden), *norms, *layers, normal(vocab, hidden) / hidden**0.5


def _features(x, mlp_norm, last_norm, up, down):
    h = F.gelu(F.linear(F.layer_norm(x, x.shape[-1:], *mlp_norm), *up), approximate="tanh")
    return F.layer_norm(x + F.linear(h, *down), x.shape[-1:], *last_norm)


def reference(x, mlp_norm, last_norm, up, down, head):
    logits = F.linear(_features(x, mlp_norm, last_norm, up, down), head)
    return logits[:, -1, :] / TEMPERATURE


@torch.compile(dynamic=False)
def _last_features(x, *weights):
    return _features(x[:, -1], *weights)


@torch.compile(dynamic=False)
def _by_sequence(logits):
    return (logits / TEMPERATURE).T.contiguous()


def standard(x, mlp_norm, last_norm, up, down, head):
    # With the vocabulary as the rows, its odd size leaves every operand of the product aligned.
    return _by_sequence(head @ _last_features(x, mlp_norm, last_norm, up, down).T)
