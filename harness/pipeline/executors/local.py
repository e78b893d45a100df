"""Who measures a sweep's points: this thread, or one thread for each device."""

import dataclasses
import functools
import queue
import threading
from collections.abc import Callable, Generator, Sequence

from harness.core.point import Point
from harness.pipeline.entries import failed_entry, now_ms
from harness.pipeline.run import Launcher
from harness.runner.pools import Station
from harness.system.errors import BadInput
from harness.tracking.journal import Entry
from harness.tracking.sweeps import Book

Measure = Callable[[Point], Entry]
Done = Generator[int, None, None]
# Yields each point's index once the book has its run. Closing it stops the work.
Crew = Callable[[Book, dict[int, Point]], Done]


def attempt(measure: Measure, point: Point, book: Book) -> Entry:
    """Bad input in one point is that point's failure."""
    try:
        entry = measure(point)
    except BadInput as error:
        run = failed_entry(point, str(error), now_ms()).run
        entry = Entry(dataclasses.replace(run, tags=run.tags | {"refused": "true"}))
    if point.request is None:
        return Entry(dataclasses.replace(entry.run, experiment=book.parent.experiment))
    return entry


def in_turn(measure: Measure) -> Crew:
    def crew(book: Book, points: dict[int, Point]) -> Done:
        for index, point in points.items():
            book.add(index, attempt(measure, point, book))
            yield index

    return crew


def side_by_side(launcher: Launcher, stations: Sequence[Station]) -> Crew:
    def crew(book: Book, points: dict[int, Point]) -> Done:
        left, stopped = list(reversed(points.items())), threading.Event()
        done: queue.Queue[int | BaseException] = queue.Queue()

        def work(station: Station) -> None:
            measure = functools.partial(launcher.measure, station=station)
            while not stopped.is_set():
                try:
                    index, point = left.pop()
                except IndexError:
                    return
                try:
                    entry = attempt(measure, point, book)
                    # Stopping kills the workers, which is no failure of their points.
                    if not stopped.is_set():
                        book.add(index, entry)
                    done.put(index)
                except BaseException as error:
                    done.put(error)
                    return

        # Daemons, since one may be waiting for another run's lock when the sweep is stopped.
        for station in stations:
            threading.Thread(target=work, args=[station], daemon=True).start()
        try:
            for _ in points:
                if isinstance(found := done.get(), BaseException):
                    raise found
                yield found
        finally:
            stopped.set()
            for station in stations:
                station.warm.interrupt()

    return crew
