"""Seeded random references, made of multilinear steps with a few near misses among them."""

import itertools
import random

import torch
import torch.nn.functional as F

SIZES = (2, 3, 4, 6, 8, 12, 16, 24)
WITH_ONES = (1, 1, 1, 2, 4, 8, 24, 96)
MOST_ELEMENTS = 2**16


def assigned(pieces, dim, spare):
    shape = list(pieces[0].shape)
    shape.insert(dim, len(pieces) + spare)
    whole = pieces[0].new_zeros(shape)
    for at, piece in enumerate(pieces):
        whole.select(dim, at).copy_(piece)
    return whole


NAMES = {"torch": torch, "F": F, "assigned": assigned, "accumulate": itertools.accumulate}


class Builder:
    """Each step is a line of source. It is kept only if it runs, and its result is small enough."""

    def __init__(self, seed, lengths):
        self.random, self.lines, self.makers = random.Random(seed), [], []
        self.lengths = lengths
        self.names = dict(NAMES)
        self.names["y"] = self.names[self.new(*self.sizes(self.random.randint(2, 4)))]
        self.lines.append("y = x0")

    def sizes(self, count):
        return [self.random.choice(self.lengths) for _ in range(count)]

    def given(self, maker):
        self.makers.append(maker)
        self.names[name := f"x{len(self.makers) - 1}"] = maker()
        return name

    def new(self, *shape):
        return self.given(lambda: torch.randn(shape, dtype=torch.float64))

    def indices(self, low, high, *shape):
        return self.given(lambda: torch.randint(low, high, shape))

    def step(self):
        y, pick, new = self.names["y"], self.random.choice, self.new
        dim, (n, m) = self.random.randrange(y.dim()), self.sizes(2)
        last, size, shape = y.shape[-1], y.shape[dim], y.shape
        rows = shape[:-1] or [2]
        return pick(
            [
                *[lambda: f"y @ {new(last, n)}"] * 4,
                lambda: f"y @ ({new(last, 24)} @ {new(24, n)} + {new(last, n)})",
                lambda: f"y @ ({new(last * 8, 2)} @ {new(2, 96)}).view(8, {last}, 96)[3]",
                lambda: f"F.linear(y, {new(n, last)}, {new(n)})",
                lambda: f"{new(n, shape[-2])} @ y",
                lambda: "y.mT @ y",
                *[lambda: f"y.{pick(['sum', 'mean'])}({dim}, keepdim={pick([True, False])})"] * 3,
                lambda: f"y * {new(last)} * 0.5",
                lambda: f"y[..., None] * {new(n)}",
                lambda: f"y / ({new(last)}.abs() + 1)",
                lambda: f"torch.sub(y, {new(last)}, alpha=2)",
                lambda: f"(y[..., None, :] - {new(n, last)}).square().sum(-1)",
                lambda: f"(y[..., None, :] - {new(n, last)}).norm(dim=-1)",
                lambda: f"y.transpose({dim}, -1)",
                lambda: "y.flatten(-2)",
                lambda: f"y.unflatten({dim}, (2, -1))",
                lambda: f"y.narrow({dim}, {size // 2}, {max(1, size // 4)})",
                lambda: "y[..., 1::3]",
                lambda: "y.diagonal(0, -2, -1)",
                lambda: "y.diag_embed()",
                lambda: f"y.{pick(['tril', 'triu'])}({pick([-1, 0, 0, 2])})",
                lambda: f"y.cumsum({dim})",
                lambda: f"y.unfold({dim}, {pick([2, 3])}, {pick([1, 2])})",
                lambda: f"y.repeat({[pick([1, 2]) for _ in shape]})",
                lambda: f"torch.cat([y, {new(*shape[:-1], n)}], -1)",
                lambda: f"torch.stack([y, -y], {dim})",
                lambda: "F.pad(y, [1, 2])",
                lambda: f"y.index_select({dim}, {self.indices(0, size, pick([2, 40]))})",
                lambda: f"y[{self.indices(-shape[0], shape[0], n, 2)}]",
                lambda: f"y[:, {self.indices(0, shape[1], n)}]",
                lambda: f"y.gather(-1, {self.indices(0, last, *shape[:-1], 1)})",
                lambda: f"y[..., None, :] @ {new(3, last, n)}[{self.indices(0, 3, *rows)}]",
                lambda: f"y @ F.one_hot({self.indices(0, 48, last)}, 48).double()",
                lambda: f"y @ F.one_hot({self.indices(0, last, 48)}, {last}).double().T",
                lambda: f"y @ ({self.indices(-2, 30, last, 1)} == torch.arange(24)).double()",
                lambda: "y * torch.zeros_like(y).scatter(-1, *y.topk(2)[::-1])",
                lambda: f"y @ F.one_hot({self.indices(0, 16, last, 3)}, 16).sum(1).bool().double()",
                lambda: f"y @ F.one_hot({new(last, 32)}.topk(3)[1], 32).sum(1).bool().double()",
                lambda: f"(0 * y[:2]).index_add(0, {self.indices(0, len(y[:2]), len(y))}, y)",
                lambda: f"F.conv1d(y, {new(n, shape[1], 2)}, {new(n)}, {pick([1, 2])}, 1)",
                lambda: f"F.conv2d(y, {new(2 * n, shape[1] // 2, 3, 2)}, None, 1, 1, 2, groups=2)",
                lambda: f"F.conv_transpose2d(y, {new(shape[1], n, 3, 2)}, {new(n)}, 2, 1, 1)",
                lambda: f"F.avg_pool2d(y, 2, {pick([1, 2])}, {pick([0, 1])})",
                lambda: f"{new(m, shape[1] * 4)} @ F.unfold(y, 2, padding=1, stride=2)",
                lambda: (
                    f"torch.{pick(['cat', 'stack'])}([y @ w for w in {new(3, last, n)}], {dim})"
                ),
                lambda: f"torch.stack([(e - {new(last)}).softmax(-1) for e in y.unbind({dim})], 1)",
                lambda: f"torch.cat([e @ {new(last, n)} for e in y.chunk(4, {dim})], {dim})",
                lambda: f"sum((y @ w).relu() for w in {new(4, last, n)})",
                lambda: f"sum(y[..., t : t + 2].cumsum(-1) * w for t, w in enumerate({new(3)}))",
                lambda: f"assigned([y @ w for w in {new(4, last, n)}], {dim}, {pick([0, 1])})",
                # Near misses: no order may move past these.
                lambda: f"y.{pick(['relu', 'tanh', 'abs'])}()",
                lambda: "y.float().double()",
                lambda: (
                    f"torch.stack([*accumulate({new(3, last, last)}, torch.matmul, initial=y)])"
                ),
                lambda: f"torch.stack([e @ e.mT * t for t, e in enumerate(y + {new(3, *shape)})])",
                lambda: "torch.cat([(e - y[0]).cumsum(-1) for e in y])",
                lambda: "y.clone().mul_(3).add_(1)",
                lambda: "y * y.sigmoid()",
                lambda: f"F.layer_norm(y, [{last}], {new(last)})",
                lambda: f"y.softmax({dim})",
                lambda: f"y.amax({dim}, keepdim=True)",
                lambda: "torch.where(y > 0, y, 0)",
                lambda: "F.avg_pool2d(y, 2, 2, 1, count_include_pad=False)",
                lambda: f"torch.zeros_like(y).scatter(-1, {self.indices(0, 1, *shape)}, 1.0) * y",
            ]
        )()

    def add_step(self):
        while True:
            count = len(self.makers)
            try:
                text = self.step()
                y = eval(text, self.names)
                if y.dim() and 1 < y.numel() <= MOST_ELEMENTS:
                    self.names["y"] = y
                    return self.lines.append(f"y = {text}")
            except (RuntimeError, IndexError, ValueError):
                pass
            del self.makers[count:]


def network(seed, sizes=SIZES):
    """A reference's source, the function, and what makes its inputs."""
    builder = Builder(seed, sizes)
    for _ in range(builder.random.randint(2, 5)):
        builder.add_step()
    parameters = ", ".join(f"x{at}" for at in range(len(builder.makers)))
    source = "\n    ".join([f"def reference({parameters}):", *builder.lines, "return y"])
    exec(source, names := dict(NAMES))
    return source, names["reference"], lambda: tuple(make() for make in builder.makers)
