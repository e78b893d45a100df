"""Each sample's Gaussian score for each class, as in deep_Mahalanobis_detector."""

import torch

SHAPE = {"samples": 16384, "dim": 2048, "classes": 10}
CPU_SHAPE = {"samples": 256, "dim": 128, "classes": 4}


def make_inputs(samples, dim, classes, *, dtype, device):
    means = torch.randn(classes, dim, dtype=dtype, device=device)
    noise = torch.randn(samples, dim, dtype=dtype, device=device)
    features = means[torch.randint(classes, (samples,), device=device)] + noise
    root = torch.randn(dim, dim, dtype=dtype, device=device) / dim**0.5
    return features, means, root @ root.T


def reference(features, means, precision):
    columns = []
    for index in range(len(means)):
        centred = features - means[index]
        score = -0.5 * torch.mm(torch.mm(centred, precision), centred.t()).diag()
        columns.append(score.view(-1, 1))
    return torch.cat(columns, 1)


@torch.compile(dynamic=False)
def _fast(features, means, precision):
    # The square is expanded, so one product with the precision serves every class.
    classes = len(means)
    means = torch.nn.functional.pad(means, (0, 0, 0, -classes % 8))
    left, right = means @ precision, means @ precision.T
    of_sample = ((features @ precision).float() * features).sum(1, keepdim=True)
    of_class = (left.float() * means).sum(1)
    scores = -0.5 * (of_sample - features @ (left + right).T + of_class)
    return scores[:, :classes].to(features.dtype)


def standard(*inputs):
    return _fast(*inputs)
