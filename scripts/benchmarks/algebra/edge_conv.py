"""An edge convolution over each point's neighbours, as in DGCNN, at inference."""

import torch
import torch.nn.functional as F

SHAPE = {"batch": 32, "points": 2048, "neighbours": 20, "inputs": 128, "outputs": 256}
CPU_SHAPE = {"batch": 2, "points": 128, "neighbours": 8, "inputs": 32, "outputs": 64}
EPS, SLOPE = 1e-5, 0.2


def make_inputs(batch, points, neighbours, inputs, outputs, *, dtype, device):
    def normal(*size):
        return torch.randn(*size, dtype=dtype, device=device)

    near = torch.randint(points, (batch, points, neighbours), device=device)
    weight = normal(outputs, 2 * inputs, 1, 1) / (2 * inputs) ** 0.5
    mean, variance = normal(outputs) / 10, 1 + normal(outputs).abs()
    gain, bias = 1 + normal(outputs) / 10, normal(outputs) / 10
    return normal(batch, inputs, points), near, weight, mean, variance, gain, bias


def reference(x, near, weight, mean, variance, gain, bias):
    batch, points, count = near.shape
    starts = torch.arange(batch, device=x.device).view(-1, 1, 1) * points
    rows = x.transpose(2, 1).contiguous()
    others = rows.view(batch * points, -1)[(near + starts).view(-1), :].view(*near.shape, -1)
    centres = rows.unsqueeze(2).repeat(1, 1, count, 1)
    edges = torch.cat((others - centres, centres), dim=3).permute(0, 3, 1, 2).contiguous()
    normed = F.batch_norm(F.conv2d(edges, weight), mean, variance, gain, bias, eps=EPS)
    return F.leaky_relu(normed, SLOPE).max(dim=-1)[0]


@torch.compile(dynamic=False)
def _fast(x, near, weight, mean, variance, gain, bias):
    # Each point is projected once. The activation rises, so the maximum can come before it.
    scale = gain * (variance.float() + EPS).rsqrt()
    of_other, of_centre = (weight.flatten(1) * scale[:, None]).chunk(2, dim=1)
    both = torch.cat((of_other, of_centre - of_other)).to(x.dtype)
    others, centres = (x.mT @ both.T).chunk(2, dim=-1)
    cloud = torch.arange(len(x), device=x.device)[:, None]
    best = others[cloud, near[..., 0]]
    for column in near.unbind(-1)[1:]:
        best = torch.maximum(best, others[cloud, column])
    normed = best.float() + centres + (bias - mean * scale)
    return F.leaky_relu(normed, SLOPE).to(x.dtype)


def standard(*inputs):
    return _fast(*inputs).mT.contiguous()
