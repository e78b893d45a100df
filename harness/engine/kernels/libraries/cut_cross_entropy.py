"""Cut Cross-Entropy: a language model's head and its loss, without storing the logits."""

import importlib
from typing import Any

from torch import Tensor

from harness.engine.graph.patterns._operation import HALVES, OperationKernel
from harness.engine.kernels.libraries import Library


def _linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, reduction: str) -> Any:
    loss = importlib.import_module("cut_cross_entropy").linear_cross_entropy
    # By default its gradient leaves out unlikely tokens, which is another task.
    return loss(x, weight.contiguous(), targets, reduction=reduction, filter_eps=None)


LIBRARY = Library(
    package="cut-cross-entropy",
    module="cut_cross_entropy",
    capabilities=range(8, 13),
    kernels={"linear_cross_entropy": OperationKernel(_linear_cross_entropy, dtypes=HALVES)},
)
