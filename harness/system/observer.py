"""How a run tells a user interface what is going on."""

import sys


class Observer:
    """Shows no progress, and passes on what user code prints."""

    def step(self, text: str) -> None:
        pass

    def sweeping(self, done: int, total: int) -> None:
        pass

    def output(self, text: str) -> None:
        sys.stderr.write(text)

    def warn(self, text: str) -> None:
        self.output(f"warning: {text}\n")
