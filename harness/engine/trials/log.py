"""Sends each of a trial's findings to its sink at once, and gathers them into its result."""

import dataclasses
from typing import Any

from harness.core.events import (
    Activity,
    GraphListed,
    LibrariesFound,
    OutcomeChanged,
    PatternsFound,
    Sink,
    TimerChosen,
    Warned,
    WasteFound,
)
from harness.core.measurement import Libraries, Outcome, Patterns, Trial
from harness.core.work import Waste


class TrialLog:
    def __init__(self, send: Sink) -> None:
        self.send = send
        self._outcomes: dict[str, Outcome] = {}
        self._step: Activity | None = None
        self._timer: str | None = None
        self._warnings: list[str] = []
        self._patterns, self._libraries = Patterns(), Libraries()
        self._waste: tuple[Waste, ...] | None = None
        self._kinds: tuple[str, ...] = ()

    @property
    def trial(self) -> Trial:
        outcomes, warnings = tuple(self._outcomes.values()), tuple(self._warnings)
        return Trial(
            outcomes,
            self._timer,
            warnings,
            self._patterns,
            self._libraries,
            self._kinds,
            self._waste,
        )

    def step(self, doing: str, name: str = "") -> None:
        if (step := Activity(doing, name)) != self._step:
            self._step = step
            self.send(step)

    def warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)
            self.send(Warned(text))

    def timer(self, asked: str, used: str, on_gpu: bool) -> None:
        self._timer = used
        self.send(TimerChosen(used))
        if on_gpu and used != asked:
            self.warn(f"timer={asked} cannot run here, so {used} was used. See `harness doctor`.")

    def patterns(self, patterns: Patterns) -> None:
        self._patterns = patterns
        self.send(PatternsFound(patterns))

    def graph(self, listing: str, kinds: tuple[str, ...]) -> None:
        self._kinds = kinds
        self.send(GraphListed(listing, kinds))

    def waste(self, waste: tuple[Waste, ...]) -> None:
        self._waste = waste
        self.send(WasteFound(waste))

    def libraries(self, libraries: Libraries) -> None:
        self._libraries = libraries
        self.send(LibrariesFound(libraries))

    def report(self, name: str, **facts: Any) -> None:
        """Adds to what is known of an implementation."""
        known = self._outcomes.get(name, Outcome(name, "checking"))
        self.conclude(dataclasses.replace(known, **facts))

    def conclude(self, outcome: Outcome) -> None:
        self._outcomes[outcome.name] = outcome
        self.send(OutcomeChanged(outcome))
