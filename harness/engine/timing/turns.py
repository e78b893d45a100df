"""A worker's side of taking turns on a device with other workers of the same sweep."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch

from harness.core.events import Need
from harness.engine import internals

# Less memory than this is not worth handing back, since the driver must then clear it.
_MOST_IDLE_BYTES = 2**31
_CLEARING_S = 0.1

# It returns once the need is met, with the number of other workers that have the device open.
Ask = Callable[[Need], int]


class Turns:
    """Tells the runner what this process needs of the device. With no `ask`, it is alone there."""

    def __init__(self, ask: Ask | None = None) -> None:
        self._ask, self._need = ask, Need.SHARED
        self.others = 0  # workers that have the device open, and wait
        self.waited_s = 0.0
        self._found_it_full = False

    @contextlib.contextmanager
    def needing(self, need: Need) -> Iterator[None]:
        """Waits until the need is met, and afterwards until the earlier one is met again."""
        before = self._need
        self._change_to(need)
        try:
            yield
        finally:
            self._change_to(before)

    def quiet(self) -> internals.Context:
        return self.needing(Need.QUIET)

    def dismiss_helpers(self) -> None:
        """Waits until the workers that compiled for this one have let go of the device."""
        assert self._ask
        self.others = self._ask(Need.ALONE)
        if self._need is not Need.SHARED:
            self._ask(self._need)

    @contextlib.contextmanager
    def following_compilers(self) -> Iterator[None]:
        """Lets go of the device while torch compiles, and has it quiet while anything tunes.

        Where tuning cannot be told from the rest, the device is kept quiet throughout.
        """
        with contextlib.ExitStack() as stack:
            if self._ask:
                try:
                    stack.enter_context(internals.around_tuning(self.quiet))
                    if torch.backends.cudnn.benchmark or internals.tunes_products():
                        stack.enter_context(self.quiet())
                    else:
                        stack.enter_context(internals.around_compiles(self._compiling))
                except internals.Missing:
                    stack.enter_context(self.quiet())
            yield

    def _compiling(self, is_awaited: bool) -> internals.Context:
        # A thread that builds beside the tuning must not give its turn away.
        can_leave = is_awaited or self._need is Need.SHARED
        return self.needing(Need.NOTHING) if can_leave else contextlib.nullcontext()

    def _change_to(self, need: Need) -> None:
        if not self._ask or need is self._need:
            return
        has_freed = self._need is not Need.NOTHING and _finish_work()
        started, self._need = time.monotonic(), need
        self.others = self._ask(need)
        if has_freed and need is Need.QUIET:
            time.sleep(max(0, started + _CLEARING_S - time.monotonic()))
        self.waited_s += time.monotonic() - started

    def note_failure(self) -> None:
        """Looks at the free memory after a failure, since a library does not say what it lacked."""
        if self._ask and torch.cuda.is_initialized():
            self._found_it_full |= torch.cuda.mem_get_info()[0] < _MOST_IDLE_BYTES

    @property
    def ran_out_of_memory(self) -> bool:
        """Says whether anything has lacked memory beside the others, even if that was caught."""
        is_watched = bool(self._ask) and torch.cuda.is_initialized()
        return is_watched and bool(self._found_it_full or torch.cuda.memory_stats()["num_ooms"])


def _finish_work() -> bool:
    """Waits for this process's kernels, and hands back much idle memory. Says whether it did."""
    if not torch.cuda.is_initialized():
        return False
    with contextlib.suppress(RuntimeError):  # a fault is found by whoever caused it
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _MOST_IDLE_BYTES:
            torch.cuda.empty_cache()
            return True
    return False
