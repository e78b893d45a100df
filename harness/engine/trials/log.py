"""Sends each of a trial's findings to its sink at once, and gathers them into its result."""

import dataclasses
from typing import Any

from harness.core.events import OutcomeChanged, PatternsFound, Sink, Step, TimerChosen, Warned
from harness.core.measurement import Outcome, Patterns, Trial


class TrialLog:
    def __init__(self, send: Sink) -> None:
        self.send = send
        self._outcomes: dict[str, Outcome] = {}
        self._timer: str | None = None
        self._warnings: list[str] = []
        self._patterns = Patterns()

    @property
    def trial(self) -> Trial:
        return Trial(
            tuple(self._outcomes.values()), self._timer, tuple(self._warnings), self._patterns
        )

    def step(self, doing: str, name: str = "") -> None:
        self.send(Step(doing, name))

    def warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)
            self.send(Warned(text))

    def timer(self, asked: str, used: str, on_gpu: bool) -> None:
        self._timer = used
        self.send(TimerChosen(used))
        if on_gpu and used != asked:
            self.warn(f"timer={asked} cannot run here, so {used} was used. See `harness doctor`.")

    def patterns(self, found: Patterns) -> None:
        self._patterns = found
        self.send(PatternsFound(found))

    def report(self, name: str, **facts: Any) -> None:
        """Adds to what is known of an implementation."""
        known = self._outcomes.get(name, Outcome(name, "checking"))
        self.conclude(dataclasses.replace(known, **facts))

    def conclude(self, outcome: Outcome) -> None:
        self._outcomes[outcome.name] = outcome
        self.send(OutcomeChanged(outcome))
