"""silu(gate) × up, element by element."""

from collections.abc import Iterator

import torch
from torch import Tensor

SHAPE = {"rows": 16384, "cols": 14336}
CPU_SHAPE = {"rows": 2048, "cols": 4096}
DTYPES = ("fp64", "fp32", "bf16", "fp16")


def make_inputs(
    rows: int, cols: int, *, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    gate = torch.randn(rows, cols, dtype=dtype, device=device)
    return gate, torch.randn_like(gate)


def reference(gate: Tensor, up: Tensor) -> Tensor:
    wide = torch.promote_types(gate.dtype, torch.float32)
    return (torch.nn.functional.silu(gate.to(wide)) * up.to(wide)).to(gate.dtype)


def slices(gate: Tensor, up: Tensor) -> Iterator[tuple[slice, tuple[Tensor, Tensor]]]:
    step = max(1, 2**24 // gate.shape[1])
    for start in range(0, len(gate), step):
        rows = slice(start, start + step)
        yield rows, (gate[rows], up[rows])


def work(rows: int, cols: int, *, dtype: torch.dtype) -> dict[str, int]:
    # For each element: negate, exponential, add one, divide, multiply.
    return {"vector_flops": 5 * rows * cols, "bytes": 3 * rows * cols * dtype.itemsize}


def backward_work(rows: int, cols: int, *, dtype: torch.dtype) -> dict[str, int]:
    # Four for the sigmoid, two for the gradient of up, and six for that of gate.
    return {"vector_flops": 12 * rows * cols, "bytes": 5 * rows * cols * dtype.itemsize}
