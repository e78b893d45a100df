"""A VQ-VAE's quantiser with its moving averages, as in the torch ports of DeepMind's Sonnet."""

import torch

SHAPE = {"vectors": 32768, "codes": 8192, "dim": 256}
CPU_SHAPE = {"vectors": 512, "codes": 128, "dim": 64}
DECAY = 0.9


def make_inputs(vectors, codes, dim, *, dtype, device):
    """Each vector lies near one code, as after training, so rounding decides no assignment."""
    book = torch.randn(codes, dim, dtype=dtype, device=device)
    noise = torch.randn(vectors, dim, dtype=dtype, device=device)
    x = book[torch.randint(codes, (vectors,), device=device)] + noise / 2
    sizes = 1 + torch.rand(codes, dtype=dtype, device=device)
    return x, book, sizes, book * sizes[:, None]


def reference(x, book, sizes, sums):
    distances = (x**2).sum(1, keepdim=True) + (book**2).sum(1) - 2 * torch.matmul(x, book.t())
    nearest = torch.argmin(distances, dim=1).unsqueeze(1)
    assigned = torch.zeros(len(x), len(book), dtype=x.dtype, device=x.device)
    assigned.scatter_(1, nearest, 1)
    sizes = sizes * DECAY + (1 - DECAY) * assigned.sum(0)
    sums = sums * DECAY + (1 - DECAY) * torch.matmul(assigned.t(), x)
    return torch.matmul(assigned, book), sizes, sums


@torch.compile(dynamic=False)
def _fast(x, book, sizes, sums):
    nearest = (book.float().square().sum(1) - 2 * (x @ book.T)).argmin(1)
    shares = torch.full((len(x),), 1 - DECAY, device=x.device)
    sizes = (sizes.float() * DECAY).index_add(0, nearest, shares)
    sums = (sums.float() * DECAY).index_add(0, nearest, x.float() * (1 - DECAY))
    return book[nearest], sizes.to(x.dtype), sums.to(x.dtype)


def standard(*inputs):
    return _fast(*inputs)
