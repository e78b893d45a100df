"""Keeps the GPU spinning while the host queues a call, so that launch time is not read as work."""

import weakref

import torch

from harness.engine.internals import spin_function

# About 0.1 ms and 13 ms at 2 GHz. A call that waits for the GPU outlasts any spin, so there is
# a limit.
_FIRST_CYCLES = 200_000
_MOST_CYCLES = 128 * _FIRST_CYCLES


class HeadStart:
    """Learns for each call how long a spin its launches need."""

    def __init__(self) -> None:
        self._cycles: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._spin, self._spun = spin_function(), torch.cuda.Event()

    def begin(self, call: object) -> None:
        self._spin(self._cycles.setdefault(call, _FIRST_CYCLES))
        self._spun.record()

    def held(self, call: object) -> bool:
        """Says whether the spin outlasted the call's launches. Ask as soon as the call returns.

        If it did not, the sample must be dropped, and the next spin is longer.
        """
        if not self._spun.query() or self.has_given_up_on(call):
            return True
        self._cycles[call] = min(4 * self._cycles[call], _MOST_CYCLES)
        return False

    def has_given_up_on(self, call: object) -> bool:
        """Says whether the call's samples are kept even if the GPU had to wait for the host."""
        return self._cycles.get(call, 0) >= _MOST_CYCLES
