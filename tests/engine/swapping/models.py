"""Small models, and packages for them whose kernels count their calls."""

import torch
import torch.nn.functional as F
from torch import nn

from harness.engine.swapping.package import Package
from harness.engine.trials.survey import cut_model
from tests.kit import spec_of

WIDTH = 32


class Norm(nn.Module):
    def __init__(self, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(WIDTH) + 0.5), eps

    def forward(self, x):
        wide = x.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * normed.to(x.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = Norm(), nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x, scale=1.0):
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return (self.down(F.silu(gate) * up) * scale).tanh()


def blocks():
    return nn.Sequential(Block(), Block())


def rms(x, weight):
    return F.rms_norm(x.float(), x.shape[-1:], eps=1e-6).to(x.dtype) * weight


def opaque(function):
    """Returns the function as a raw kernel is: autograd does not see through it."""
    return lambda *inputs: function(*(each.detach() for each in inputs))


class Regions:
    """A model's regions in a folder, as in a package."""

    def __init__(self, folder, model, *inputs, **kwargs):
        def call(model, *inputs):
            return model(*inputs, **kwargs)

        with torch.no_grad():
            cut = cut_model(call, (model, *inputs), spec_of(), has_tf32=False)
        (folder / "regions").mkdir()
        self.references = {}
        for each in cut.regions:
            (folder / "regions" / f"{each.region.name}.py").write_text(each.text)
            exec(each.text, names := {})
            self.references[each.region.name] = names["reference"]
        self.calls = {each.region.name: each.region.calls for each in cut.regions}
        self.left = dict.fromkeys(self.references, "eager")
        self.package = Package(folder, next(model.parameters()).device.type)

    def optimize(self, model, graph=False, **kernels):
        return self.package.optimize(model, self.left | kernels, graph, compiled=True)


def use_of(model, region):
    return next(each for each in model.forward.uses() if each.region == region)
