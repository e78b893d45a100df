"""Runs a call with cuDNN's search for the fastest convolutions."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


def searching(call: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a call that searches, in a thread of its own.

    Torch keeps a thread's first plan for each shape, searched or not.
    """
    thread = ThreadPoolExecutor(1)

    def searched(stream: torch.cuda.Stream, has_grad: bool, *inputs: Any) -> Any:
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with torch.cuda.stream(stream), torch.set_grad_enabled(has_grad):
                return call(*inputs)
        finally:
            torch.backends.cudnn.benchmark = before

    def entry(*inputs: Any) -> Any:
        state = torch.cuda.current_stream(), torch.is_grad_enabled()
        return thread.submit(searched, *state, *inputs).result()

    return entry
