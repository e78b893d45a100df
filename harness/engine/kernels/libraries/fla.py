"""Flash Linear Attention: the gated delta rule in chunks."""

import importlib
from typing import Any

from torch import Tensor

from harness.engine.graph.patterns._operation import HALVES, OperationKernel
from harness.engine.kernels.libraries import Library


def _gated_delta(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, state: Tensor | None
) -> Any:
    rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return rule(q, k, v, g, beta, scale=scale, initial_state=state, output_final_state=True)


LIBRARY = Library(
    package="fla-core",
    module="fla",
    capabilities=range(8, 13),
    kernels={
        "gated_delta": OperationKernel(_gated_delta, lambda q, *_: q.shape[-1] <= 256, HALVES)
    },
)
