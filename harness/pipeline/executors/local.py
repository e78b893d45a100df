"""Executors on this machine: this thread, or one thread for each of the devices' lanes."""

import dataclasses
import functools
import queue
import threading
from collections.abc import Callable, Generator, Sequence

from harness.core.point import Point
from harness.pipeline.entries import failed_entry, now_ms
from harness.pipeline.run import Pipeline
from harness.runner.lanes import lanes_on
from harness.runner.pools import DevicePool
from harness.system.errors import BadInput
from harness.tracking.journal import Entry
from harness.tracking.sweeps import SweepLog

Measure = Callable[[Point], Entry]
Done = Generator[int, None, None]
# Yields each point's index once the sweep's log has its run. Closing it stops the work.
Executor = Callable[[SweepLog, dict[int, Point]], Done]


def attempt(measure: Measure, point: Point, sweep_log: SweepLog) -> Entry:
    """Measures one point of a sweep. Bad input in it becomes that point's failure."""
    try:
        entry = measure(point)
    except BadInput as error:
        run = failed_entry(point, str(error), now_ms()).run
        entry = Entry(dataclasses.replace(run, tags=run.tags | {"refused": "true"}))
    if point.request is None:
        return Entry(dataclasses.replace(entry.run, experiment=sweep_log.parent.experiment))
    return entry


def in_turn(measure: Measure) -> Executor:
    def executor(sweep_log: SweepLog, points: dict[int, Point]) -> Done:
        for index, point in points.items():
            sweep_log.add(index, attempt(measure, point, sweep_log))
            yield index

    return executor


def on_devices(pipeline: Pipeline, pools: Sequence[DevicePool]) -> Executor:
    """Returns an executor that has several points under way on each device, where that is safe."""

    def executor(sweep_log: SweepLog, points: dict[int, Point]) -> Done:
        requests = [point.request for point in points.values() if point.request]
        with lanes_on(pools, requests, pipeline.observer) as lanes:
            alone = in_turn(functools.partial(pipeline.measure, pool=lanes[0]))
            yield from (_side_by_side(pipeline, lanes) if lanes[1:] else alone)(sweep_log, points)

    return executor


def _side_by_side(pipeline: Pipeline, pools: Sequence[DevicePool]) -> Executor:
    def executor(sweep_log: SweepLog, points: dict[int, Point]) -> Done:
        left, stopped = list(reversed(points.items())), threading.Event()
        done: queue.Queue[int | BaseException] = queue.Queue()

        def work(pool: DevicePool) -> None:
            measure = functools.partial(pipeline.measure, pool=pool)
            while not stopped.is_set():
                try:
                    index, point = left.pop()
                except IndexError:
                    return
                try:
                    entry = attempt(measure, point, sweep_log)
                    # Stopping kills the workers, which is no failure of their points.
                    if not stopped.is_set():
                        sweep_log.add(index, entry)
                    done.put(index)
                except BaseException as error:
                    done.put(error)
                    return

        # Daemons, since one may be waiting for another run's lock when the sweep is stopped.
        for pool in pools:
            threading.Thread(target=work, args=[pool], daemon=True).start()
        try:
            for _ in points:
                if isinstance(result := done.get(), BaseException):
                    raise result
                yield result
        except BaseException:
            stopped.set()
            for pool in pools:
                pool.warm.interrupt()
            raise

    return executor
