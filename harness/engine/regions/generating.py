"""Chooses which steps of a generation are recorded, and how many others each stands for.

Steps of decoding that run the same operators differ only in length. Recording one takes a hundred
times as long as running it, so only the middle one of each such set is recorded.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from harness.engine.internals import TorchDispatchMode, autograd_number
from harness.engine.regions.places import DECODE, Follower
from harness.engine.tensors import Inputs, tensors_in


def weights_of(call: Callable[[], Any], inputs: Inputs) -> list[int]:
    """Runs the call, and returns how many stages each of its stages stands for. 0 skips it."""
    follower, gpus = Follower(inputs), {e.device for e in tensors_in(inputs) if e.is_cuda}
    with (
        torch.random.fork_rng(list(gpus)),  # so that the recording samples the same tokens
        torch.compiler.set_stance("force_eager"),
        follower.following(),
        _Listing(follower) as listing,
    ):
        call()
    phases, alike = follower.phases(), defaultdict(list)
    for stage in range(follower.stage + 1):
        is_decode = phases and phases[stage] == DECODE and not listing.has_backward
        alike[(follower.batch_in(stage), listing.hashes[stage]) if is_decode else stage].append(
            stage
        )
    weights = {stages[len(stages) // 2]: len(stages) for stages in alike.values()}
    return [weights.get(stage, 0) for stage in range(follower.stage + 1)]


class _Listing(TorchDispatchMode):
    """Keeps a hash of each stage's operators, without their arguments."""

    supports_higher_order_operators = True

    def __init__(self, follower: Follower) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._follower, self.has_backward = follower, False
        self.hashes: dict[int, int] = defaultdict(int)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stage = self._follower.stage
        self.hashes[stage] = hash((self.hashes[stage], func))
        self.has_backward |= autograd_number()[1]
        return func(*args, **(kwargs or {}))
