"""A small model: the feed-forward half of a transformer's block, in KernelBench's format.

harness rank task=file task.path=examples/block.py incumbent=quick
"""

import torch
from torch import nn

WIDTH, TOKENS = 256, 512


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def get_inputs():
    return [torch.randn(TOKENS, WIDTH)]


def get_init_inputs():
    return []
