"""The time that a sweep is said to have left."""

from types import SimpleNamespace

import pytest

from harness.report import progress


@pytest.mark.parametrize("resumed_at", [0, 5])
def test_the_pace_is_that_of_this_commands_points_and_soon_leaves_out_the_first(
    monkeypatch, capsys, resumed_at
):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    with progress.showing_progress() as observer:
        # Recording a model took the first 80 s.
        for done, now in enumerate([80, 90, 92, 96], resumed_at):
            clock.monotonic = lambda now=now: now
            observer.sweeping(done, resumed_at + 10)
    said = [line.partition(", ")[2] for line in capsys.readouterr().err.splitlines()]
    assert said == ["", "about 90 s left", "about 16 s left", "about 21 s left"]
