"""Points that are measured in other processes, which reach the sweep only through its journal."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from harness.analysis.gates.lookup import times_of
from harness.config.plugins import launch, plugin_settings
from harness.core.point import Point
from harness.pipeline.executors.local import Done, Executor, attempt
from harness.pipeline.run import Pipeline
from harness.system.observer import Observer
from harness.tracking.records import Records
from harness.tracking.sweeps import SweepLog


def measure_apart(home: Path, sweep_log: SweepLog, index: int, point: Point) -> None:
    observer = Observer()
    pipeline = Pipeline(observer, Records(observer.warn, home, uploads=False))
    sweep_log.add(index, attempt(pipeline.measure, point, sweep_log))


def self_contained(point: Point, pipeline: Pipeline) -> Point:
    """Returns the point with its gate's times looked up, since a job must not open the store."""
    if not (point.request and point.request.gate.run) or point.stored:
        return point
    return dataclasses.replace(
        point, gate_times=tuple(times_of(point.request.gate, pipeline.runs_named))
    )


def through_launcher(pipeline: Pipeline, words: Sequence[str]) -> Executor:
    """Returns an executor that uses one of Hydra's launchers, such as joblib's.

    The device's lock keeps its jobs' timings apart.
    """
    plugin_settings(words)  # refuses what it cannot compose
    home = pipeline.records.home

    def executor(sweep_log: SweepLog, points: dict[int, Point]) -> Done:
        sent = {index: self_contained(point, pipeline) for index, point in points.items()}
        pipeline.observer.step(f"waiting for {words[0]}")
        launch(words, list(sent), lambda index: measure_apart(home, sweep_log, index, sent[index]))
        yield from sent

    return executor
