"""Uploads a sweep's runs from a thread, so that measuring never waits for a store."""

import threading
from collections import deque

from harness.core.run import Run
from harness.system.errors import BadInput
from harness.tracking.records import KEPT, Records, StoreError, is_outage

_RETRY_S = 5.0


class Uploader:
    """Uploads runs from a thread.

    A store that is down costs one warning. It is tried again, and then gets what it missed.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        self._queue: deque[Run] = deque()
        self._changed = threading.Condition()
        self._down, self._finishing = records.is_down, False
        self._warned = {"down"} if records.is_down else set[str]()
        self._lost = False
        self.uploaded: dict[str, Run] = {}  # by journal id
        # A daemon, so that a request which hangs does not keep the process alive.
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def put(self, *runs: Run) -> None:
        with self._changed:
            self._queue.extend(runs)
            self._changed.notify_all()

    def wait(self) -> None:
        """Waits until it has nothing to do, or nothing that it can do."""
        with self._changed:
            self._changed.wait_for(lambda: self._down or not self._queue)

    def finish(self, limit_s: float | None = None) -> bool:
        """Waits for the remaining uploads, and says whether everything has been uploaded."""
        with self._changed:
            self._finishing = True
            self._changed.notify_all()
        self._thread.join(limit_s)
        with self._changed:
            whole = not (self._queue or self._lost)
            self._queue.clear()
        return whole

    def _work(self) -> None:
        while True:
            with self._changed:
                if self._down:
                    self._changed.wait_for(lambda: self._finishing, _RETRY_S)
                self._changed.wait_for(lambda: self._queue or self._finishing)
                if not self._queue:
                    return
                run = self._queue[0]
            reached = self._upload(run)
            with self._changed:
                self._down = not reached
                if reached and self._queue:
                    self._queue.popleft()
                self._changed.notify_all()
                if self._down and self._finishing:
                    return

    def _upload(self, run: Run) -> bool:
        """Uploads one run, and says whether the store was reached."""
        try:
            self.uploaded[run.run_id] = self._records.upload(run)
        except (StoreError, BadInput) as error:
            is_down = is_outage(error)
            self._lost |= not is_down
            if (kind := "down" if is_down else str(error)) not in self._warned:
                self._warned.add(kind)
                self._records.warn(f"{error}\n{KEPT}")
            return not is_down
        return True
