"""A linear layer with packed 4-bit weights in shuffled groups, as AutoGPTQ's torch path runs it."""

import torch

SHAPE = {"tokens": 512, "inputs": 8192, "outputs": 8192}
CPU_SHAPE = {"tokens": 16, "inputs": 512, "outputs": 128}
GROUP = 128


def make_inputs(tokens, inputs, outputs, *, dtype, device):
    def words(*size):
        return torch.randint(-(2**31), 2**31 - 1, size, dtype=torch.int32, device=device)

    x = torch.randn(tokens, inputs, dtype=dtype, device=device)
    scales = (1 + torch.rand(inputs // GROUP, outputs, dtype=dtype, device=device)) / 1000
    group_of = (torch.randperm(inputs, device=device) // GROUP).int()
    return x, words(inputs // 8, outputs), words(inputs // GROUP, outputs // 8), scales, group_of


def reference(x, packed, packed_zeros, scales, group_of):
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device).unsqueeze(0)
    zeros = packed_zeros.unsqueeze(2).expand(-1, -1, 8)
    zeros = torch.bitwise_right_shift(zeros, shifts.unsqueeze(0)).to(torch.int8)
    zeros = (torch.bitwise_and(zeros, 15) + 1).reshape(scales.shape)
    levels = packed.unsqueeze(1).expand(-1, 8, -1)
    levels = torch.bitwise_right_shift(levels, shifts.unsqueeze(-1)).to(torch.int8)
    levels = torch.bitwise_and(levels, 15).reshape(-1, packed.shape[1])
    return torch.matmul(x, scales[group_of.long()] * (levels - zeros[group_of.long()]))


@torch.compile(dynamic=False)
def _unpacked(packed, shifts):
    return (((packed[..., None] >> shifts) & 15) + 1).to(torch.int8).flatten(1)


@torch.compile(dynamic=False)
def _weight(packed, zeros, scales, group_of, shifts):
    levels = ((packed[:, None] >> shifts[:, None]) & 15).flatten(0, 1)
    return ((levels - zeros[group_of]) * scales[group_of].float()).to(scales.dtype)


def standard(x, packed, packed_zeros, scales, group_of):
    # One pass makes the weight, apart from the product, so that cuBLAS gets the product.
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=x.device)
    return x @ _weight(packed, _unpacked(packed_zeros, shifts), scales, group_of, shifts)
