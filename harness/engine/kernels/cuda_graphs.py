"""An implementation as a CUDA graph that reads the task's inputs where they are."""

import operator
from typing import Any

import torch

from harness.core.results import GRAPHED
from harness.engine.kernels.implementation import Implementation, NotApplicable
from harness.engine.tensors import Inputs


def graphed(plain: Implementation, inputs: Inputs) -> Implementation:
    """Returns it as a graph. It runs first, so that nothing is compiled during the capture."""
    stream, before = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
    with plain.context(), torch.cuda.stream(stream):
        torch.cuda.synchronize()
        plain.call(*inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            plain.call(*inputs)
        except RuntimeError as error:
            raise NotApplicable("it waits for the GPU, which a CUDA graph cannot do") from error
        finally:
            torch.cuda.set_sync_debug_mode(before)
    replay = _Replay(plain, stream)
    return Implementation(
        GRAPHED, replay, source=plain.source, shortfall=plain.shortfall, is_attempt=True
    )


class _Replay:
    def __init__(self, plain: Implementation, stream: torch.cuda.Stream) -> None:
        self._plain, self._stream = plain, stream
        self._inputs: Inputs | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self._inputs is None or not all(map(operator.is_, inputs, self._inputs)):
            self._graph = torch.cuda.CUDAGraph()
            with self._plain.context(), torch.cuda.graph(self._graph, stream=self._stream):
                self._answer = self._plain.call(*inputs)
            self._inputs = inputs
        self._graph.replay()
        return self._answer
