"""Many runs in one table."""

import datetime
from collections.abc import Sequence

from harness.analysis.summary import FAILED, summary_of_sweep
from harness.core.figures import counted, digits, headroom_of, short_id, times
from harness.core.logged_run import LoggedRun
from harness.core.logged_sweeps import LoggedSweep
from harness.core.run import Run
from harness.core.settings import NO_EFFECT, meaning_of_param
from harness.report.candidate import candidate_statements, score_statements
from harness.report.console import Cell, print_facts, print_table, say, styled
from harness.report.verdict import as_facts

_FIGURES = ("time µs", "floor µs", "headroom")
_JUDGED = ("candidate µs", "speed-up", "gate")


def print_sweep(parent: Run, runs: Sequence[Run]) -> None:
    sweep, points = LoggedSweep.of(parent), [LoggedRun.of(each) for each in runs]
    timed = [run for run in points if run.floor_us]
    places = dict.fromkeys(run.place for run in timed)
    say(f"{counted(len(points), 'point')}{' on ' if places else ''}{', '.join(places)}", "bold")
    summary = summary_of_sweep(parent, runs)
    for notice in summary.notices:
        say(notice, "bold red")
    say()
    varying = varying_params(timed)
    headers = ("run", "task", *varying, "best", *_FIGURES, "tier", "bound", *_JUDGED, "caveats")
    rows = [
        [
            short_id(run),
            run.name,
            *(run.params.get(key, "") for key in varying),
            run.best,
            *_figures(run),
            run.bound or "",
            *_judged(run),
            " ".join(run.caveats),
        ]
        for run in points
    ]
    print_table(headers, rows, (*_FIGURES, *_JUDGED[:2]))
    say()
    rejections = [
        (label, f"{short_id(run)}: {text[:400]}", True)
        for run in points
        for label, text, bad in candidate_statements(run)
        if bad
    ]
    judged = as_facts([*rejections, *score_statements(points)]) + _best_trial(sweep, timed, varying)
    lines = (line for run in points for line in run.warnings)
    idle = [("Warning", line) for line in dict.fromkeys(lines) if NO_EFFECT in line]
    doubts = as_facts([(label, text, label == FAILED) for label, text in summary.doubts])
    print_facts([*doubts, *judged, *idle, ("Sweep", sweep.run_id)])


def _best_trial(
    sweep: LoggedSweep, runs: Sequence[Run], varying: Sequence[str]
) -> list[tuple[str, Cell]]:
    direction, _, metric = sweep.search_aim.partition(" ")
    if not (scored := [run for run in runs if metric in run.metrics]):
        return []
    best = (min if direction == "minimize" else max)(scored, key=lambda run: run.metrics[metric])
    named = " ".join([best.name, *(f"{k}={best.params[k]}" for k in varying if k in best.params)])
    return [("Best", f"{short_id(best)}: {named}, {metric} {digits(best.metrics[metric])}")]


def print_runs(runs: Sequence[Run]) -> None:
    experiments = len({run.experiment for run in runs}) > 1
    headers = ("run", "started", "experiment", "name", "label", "on", *_FIGURES, "tier", *_JUDGED)
    rows = [
        [
            short_id(run),
            f"{datetime.datetime.fromtimestamp(run.started_ms / 1e3):%Y-%m-%d %H:%M}",
            run.experiment if experiments else "",
            run.name,
            run.label,
            run.place,
            *_figures(run),
            *_judged(run),
        ]
        for run in map(LoggedRun.of, runs)
    ]
    print_table(headers, rows, (*_FIGURES, *_JUDGED[:2]))


def short_name(run: Run) -> str:
    return f"{'sweep' if run.is_sweep else 'run'} {short_id(run)}"


def varying_params(runs: Sequence[Run]) -> list[str]:
    """Returns the settings that tell these runs apart, where their names do not."""
    keys = dict.fromkeys(key for run in runs for key in run.params)

    def varies(key: str) -> bool:
        # A projected run has no Triton or driver, which is no difference in settings.
        among = [run for run in runs if key not in ("triton", "driver", "timer") or run.timed]
        return len({run.params.get(key) for run in among}) > 1

    shown = [key for key in keys if meaning_of_param(key).listed and varies(key)]
    if len({run.params["device"] for run in runs if "device" in run.params}) > 1:
        shown.insert(0, "device")
    if "torch" in shown:
        shown = [key for key in shown if key != "env.python"]
    if "env" in shown:
        shown = [key for key in shown if not key.startswith("env.")]
    for named_by in ("task", "candidate"):
        names, paths = ({run.params.get(k) for run in runs} for k in (named_by, f"{named_by}.path"))
        if len(paths) <= len(names):
            shown = [key for key in shown if key != f"{named_by}.path"]
    return shown


def _figures(run: Run) -> list[Cell]:
    if run.tier:
        tier = styled(run.tier, "bold")
    elif run.status in (None, "ok"):
        tier = styled("")
    else:
        tier = styled(str(run.status), "red" if run.status == "failed" else "")
    return [digits(run.time_us), digits(run.floor_us), headroom_of(run), tier]


def _judged(run: LoggedRun) -> list[Cell]:
    candidate, gate = run.candidate, run.gate.result
    own = styled(candidate.status, "red") if candidate.is_rejected else digits(candidate.time_us)
    return [own, times(run.speedup), styled(gate, "red" if gate == "fail" else "")]
