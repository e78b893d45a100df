"""Makes a leaderboard's sweep from folders of submissions, and logs its standings."""

import dataclasses
import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from harness.analysis.leaderboard import ENTRANT, RANKING_BY, TASK, Leaderboard, leaderboard_of
from harness.config.placement import Placement
from harness.core.point import Point
from harness.core.request import Candidate, Incumbents, Request
from harness.core.run import Run
from harness.pipeline.dispatch import executor_for
from harness.pipeline.expand import benchmarks_of
from harness.pipeline.run import Pipeline
from harness.pipeline.sweep import run_sweep
from harness.pipeline.sweep_kind import Closed, Ending, SweepKind
from harness.report.leaderboard import leaderboard_files
from harness.system.errors import BadInput
from harness.system.limits import require_few_points
from harness.system.observer import Observer
from harness.tracking.journal import Entry
from harness.tracking.records import Records, as_journalled
from harness.tracking.sweeps import Plan, SweepLog

_SUFFIXES = (".py", ".json", ".cu", ".cpp", ".cc", ".so")


def entrants_in(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder. Submissions lie in SUBMISSIONS/ENTRANT/TASK.py.")
    folders = (each for each in sorted(folder.iterdir()) if each.is_dir())
    entrants = {each.name: each for each in folders if not each.name.startswith((".", "__"))}
    if not entrants:
        raise BadInput(f"{folder} has no entrants. Submissions lie in SUBMISSIONS/ENTRANT/TASK.py.")
    for name in entrants:
        if name != name.encode(errors="replace").decode():
            raise BadInput(f"the folder {name!a} is not named in UTF-8.")
    return entrants


def leaderboard_points(
    tasks: Sequence[Point], entrants: dict[str, Path], observer: Observer
) -> list[Point]:
    """Returns a point for each task's incumbents and for each submission, at each benchmark.

    Each of `tasks` has the settings for its incumbents, and for a candidate without a file.
    """
    requests = [point.request for point in tasks if point.request]
    names = _names(requests)
    repeated = {name for name, count in Counter(names).items() if count > 1}
    files = {entrant: _files_in(folder) for entrant, folder in entrants.items()}
    points = []
    for name, request in zip(names, requests, strict=True):
        key = f"{name} #{request.task.shapes}" if name in repeated else name
        benchmarks, ranking_by = benchmarks_of(request, observer)
        tags = {TASK: key} | ({RANKING_BY: ranking_by} if ranking_by else {})
        for each in benchmarks:
            alone = dataclasses.replace(each, candidate=Candidate())
            points.append(Point({"sweep": "leaderboard", "task": key}, alone, tags=tags))
            for entrant in entrants:
                if submitted := _files_for(name, files[entrant]):
                    points.append(_submitted(key, each, entrant, submitted))
    for entrant, own in files.items():
        used = [_files_for(name, own) for name in set(names)]
        unused = [path.name for path in own.values() if not any(path in each for each in used)]
        if unused and not all(used):
            observer.warn(
                f"{entrant} lacks a task, and has files that fit none: {', '.join(unused[:5])}"
            )
    require_few_points(len(points))
    return points


def _names(requests: list[Request]) -> list[str]:
    """Returns each task's name, with its folder where tasks share a name."""
    tasks = [request.task for request in requests]
    uses = Counter(name for name, _ in {(task.name, task.path) for task in tasks})
    return [
        f"{Path(task.path).parent.name}/{task.name}"
        if task.path and uses[task.name] > 1
        else task.name
        for task in tasks
    ]


def _files_in(folder: Path) -> dict[str, Path]:
    """Returns an entrant's kernel files, by their paths within the folder in lower case."""
    found, seen = [], set()
    for root, folders, names in os.walk(folder, followlinks=True):
        is_new = (real := Path(root).resolve()) not in seen  # a link may lead in a circle
        seen.add(real)
        folders[:] = sorted(folders) if is_new else []
        found += [Path(root, name) for name in names]
    paths = {_folded(f"/{path.relative_to(folder)}"): path for path in sorted(found)}
    return {key: path for key, path in paths.items() if key.endswith(_SUFFIXES) and "/." not in key}


def _folded(name: str) -> str:
    """Returns a name in lower case, with its accents composed, as a Mac does not save them."""
    return unicodedata.normalize("NFC", name).lower()


def _files_for(task: str, files: dict[str, Path]) -> list[Path]:
    """Returns the files that are named after the task.

    A Python file comes before the sources of its name that it may build.
    """
    forms = f"/{task}", f"/{task}/submission", f"/{task}/solution"
    ends = tuple(map(_folded, forms))
    named = [path for key, path in files.items() if key.rpartition(".")[0].endswith(ends)]
    return [path for path in named if path.suffix.lower() == ".py"] or named


def _submitted(task: str, request: Request, entrant: str, files: list[Path]) -> Point:
    settings = {"sweep": "leaderboard", "task": task, "entrant": entrant}
    tags = {TASK: task, ENTRANT: entrant}
    candidate = dataclasses.replace(request.candidate, name=entrant, path=str(files[0]))
    request = dataclasses.replace(request, candidate=candidate, incumbent=Incumbents("none"))
    if len(files) > 1:
        why = f"{entrant} has several files for {task}: {', '.join(map(str, files))}."
        return Point(settings, request, why, tags=tags)
    return Point(settings, request, tags=tags)


def _with_standings(ending: Ending) -> Closed:
    """Adds the page and the tables of the standings, once every submission has been tried."""
    if ending.is_cut_short:
        return ending.parent, {}
    return ending.parent, leaderboard_files(_standings(ending.records, ending.sweep_log))


LEADERBOARD = SweepKind(
    recognises=lambda parent: "leaderboard" in parent.tags, close=_with_standings
)


def run_leaderboard(
    pipeline: Pipeline,
    placement: Placement,
    points: Sequence[Point],
    entrants: Sequence[str],
    out: Path,
    tags: dict[str, str],
) -> Run:
    """Measures the points, and returns their parent. That remembers `out`, for a resume."""
    plan = Plan(tuple(points), placement.words, entrants=tuple(entrants))
    executor = executor_for(pipeline, placement, points)
    return run_sweep(pipeline, LEADERBOARD, plan, {"leaderboard": str(out)} | tags, executor)[0]


def _standings(records: Records, sweep_log: SweepLog) -> Leaderboard:
    return leaderboard_of(sweep_log.plan().entrants, sweep_log.runs(), records.readable_measurement)


def page_of(records: Records, sweep: Run) -> str | None:
    """Returns a leaderboard's own page, which it has once every submission has been tried."""
    page = records.files(sweep).get("leaderboard.html")
    return page.decode() if page and records.journal.is_own(sweep.journal_id) else None


def log_standings(records: Records, sweep: Run) -> tuple[Leaderboard, list[Run]]:
    """Logs a run for each entrant, and returns the leaderboard with those runs.

    The same results are logged only once.
    """
    sweep_log = SweepLog(records.journal, records.journal.run(sweep.journal_id))
    board, logged = _standings(records, sweep_log), []
    results = " ".join(run.run_id for run in sweep_log.runs())
    for row in board.as_runs():
        run = dataclasses.replace(
            row,
            run_id=hashlib.sha256(f"{results} {row.name}".encode()).hexdigest()[:32],
            experiment=sweep.experiment,
            started_ms=sweep.ended_ms or 0,
            ended_ms=sweep.ended_ms,
            tags=row.tags | {"leaderboard": sweep.run_id},
        )
        is_known = records.journal.has(run.run_id)
        logged.append(as_journalled(run) if is_known else records.log(Entry(run)))
    return board, logged
