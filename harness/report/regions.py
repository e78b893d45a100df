"""A model's ranking: in the terminal, as a page, and at the top of its page in MLflow."""

import math
from collections.abc import Sequence

from harness.analysis.regions import (
    Contest,
    beats,
    contests_in,
    cut_us,
    host_wait_share,
    in_rank_order,
    kept_regions,
    to_gain_us,
)
from harness.analysis.summary import FAILED, partial_of, summary_of_sweep
from harness.core.figures import counted, digits, headroom_of, short_id, times
from harness.core.logged_sweeps import LoggedRanking, LoggedRegion
from harness.core.run import Run
from harness.report.console import print_facts, print_table, say
from harness.report.formats import filled_columns
from harness.report.templates import render
from harness.report.traces import TRACE_COLUMNS, TRACE_MEANINGS, trace_cells, trace_facts, trace_us
from harness.system.text import markdown_facts, markdown_text, shortened

Facts = list[tuple[str, str]]
_GAINS = ("switch µs", "to", "new kernel µs")
_TIMED = (*_GAINS, "eager µs", "best µs", "floor µs", "headroom", "tier", "limit")
_PROJECTED = ("all calls µs", "share", "floor µs", "bound")
_FIGURES: tuple[str, ...] = ("calls", "headroom", "share")
_FIGURES += tuple(e for e in (*_TIMED, *_PROJECTED, *TRACE_COLUMNS) if e.endswith("µs"))
_FAR = 0.1  # from the model's own time, for the sum of its regions or a prediction
_DESCRIBED = ("calls", *_GAINS, "tier", "share", "floor µs", TRACE_COLUMNS[0], "run")
_SHOWN_MODULES, _DESCRIBED_ROWS = 60, 12
_MEANINGS = (
    "switch is what an existing kernel saves today, and new kernel is what is left for a new one, "
    "both over all calls. The other times are of one call."
)


def print_ranking(parent: Run, points: Sequence[Run], page: str = "") -> None:
    ranking, runs = _read(parent, points)
    say(title_of(ranking), "bold")
    for notice in _notices(ranking, runs):
        say(notice, "bold red")
    say()
    print_table(*_table(runs, _SHOWN_MODULES), _FIGURES)
    say()
    facts = _facts(ranking, runs) + _doubts(ranking, runs)
    facts += [("Columns", meanings)] if (meanings := _meanings(ranking)) else []
    print_facts([*facts, *([("Page", page)] if page else []), *_next(ranking, runs)])


def _notices(ranking: LoggedRanking, runs: Sequence[LoggedRegion]) -> list[str]:
    """Returns what a reader must know before any figure."""
    return [str(each) for each in (partial_of(ranking, len(runs)), _host_bound(ranking)) if each]


def _doubts(ranking: LoggedRanking, runs: Sequence[LoggedRegion]) -> Facts:
    summary = summary_of_sweep(ranking, runs)
    left_out = [(FAILED, "A region that failed is in no sum.")] if summary.errors else []
    return [*summary.doubts, *left_out, *(("Warning", line) for line in ranking.warnings)]


def _next(ranking: LoggedRanking, runs: Sequence[LoggedRegion]) -> Facts:
    """Returns the commands to go on with, and the ranking's id."""
    steps = "harness extract RUN --out task.py"
    if not (ranking.obstacle or ranking.trace_device or partial_of(ranking, len(runs))):
        steps += f", or harness apply {short_id(ranking)} [REGION=FILE]"
    return [*([("Next", steps)] if _meanings(ranking) else []), ("Ranking", ranking.journal_id)]


def ranking_html(parent: Run, points: Sequence[Run]) -> str:
    ranking, runs = _read(parent, points)
    headers, rows = _table(runs)
    ordered = in_rank_order(runs)
    most = max(map(to_gain_us, ordered), default=0)
    bars = [
        [round(100 * (us or 0) / most, 1) for us in (run.switch_us, run.new_kernel_us)]
        for run in (ordered if most else ())
    ]
    return render(
        "regions.html",
        title=title_of(ranking),
        notices=_notices(ranking, runs),
        is_partial=bool(partial_of(ranking, len(runs))),
        doubts=_doubts(ranking, runs),
        facts=_facts(ranking, runs) + _next(ranking, runs),
        meanings=_meanings(ranking),
        headers=headers,
        rows=rows,
        figures=_FIGURES,
        bars=bars,
    )


def ranking_text(parent: Run, points: Sequence[Run]) -> str:
    """Returns the ranking's main facts and first rows in Markdown."""
    ranking, runs = _read(parent, points)
    headers, rows = _table(runs, _SHOWN_MODULES)
    said = [*_next(ranking, runs)[:-1], *_doubts(ranking, runs)[:8], *_facts(ranking, runs)[:6]]
    facts = markdown_facts((label, text[:300]) for label, text in said)
    # MLflow shows a table without rules, and only after "Show more".
    cells = (zip(headers[1:], row[1:], strict=True) for row in rows[:_DESCRIBED_ROWS])
    texts = (" · ".join(f"{k} {v}" for k, v in each if v and k in _DESCRIBED) for each in cells)
    listed = [
        f"1. **{markdown_text(row[0])}** {markdown_text(text)}"
        for row, text in zip(rows, texts, strict=False)
    ]
    notices = (markdown_text(each) for each in _notices(ranking, runs))
    return "\n\n".join([*notices, *facts[:1], "\n".join(listed), *facts[1:]])


def _meanings(ranking: LoggedRanking) -> str:
    said = [TRACE_MEANINGS] if ranking.trace_device else []
    return " ".join([*said, _MEANINGS] if ranking.regions_us else said)


def _read(parent: Run, points: Sequence[Run]) -> tuple[LoggedRanking, list[LoggedRegion]]:
    return LoggedRanking.of(parent), [LoggedRegion.of(each) for each in points]


def title_of(ranking: LoggedRanking) -> str:
    name = ranking.name.removeprefix("rank ")
    if ranking.trace_device:
        return f"{name}, recorded on {ranking.trace_device}"
    return f"{name} on {ranking.place}"


def _host_bound(ranking: LoggedRanking) -> str:
    if not (idle := host_wait_share(ranking)):
        return ""
    return (
        f"The GPU waits for the host {idle:.0%} of the time, so a faster kernel would not help. "
        "Use CUDA graphs, or a larger batch."
    ) + (" The profiler slows the host too, so check without it." if ranking.trace_device else "")


def _table(
    runs: Sequence[LoggedRegion], width: int | None = None
) -> tuple[list[str], list[list[str]]]:
    is_timed, traced_us = any(run.timed for run in runs), trace_us(runs)
    whole_us = sum(run.over_all_calls(run.floor_us) for run in kept_regions(runs))
    rows = []
    for run in in_rank_order(runs):
        if is_timed:
            figures = _timed(run)
        else:
            floor_us = 0 if traced_us else run.over_all_calls(run.floor_us)
            share = f"{floor_us / whole_us:.1%}" if floor_us else ""
            figures = [digits(floor_us), share, digits(run.floor_us), run.bound or ""]
        calls = "" if run.calls is None else f"{run.calls:.0f}"
        texts = [shortened(each, width) if width else each for each in (run.operator, run.modules)]
        figures = [*trace_cells(run, traced_us), *figures]
        rows.append([run.region, run.phase, calls, *figures, *texts, short_id(run)])
    headers = ["region", "phase", "calls", *TRACE_COLUMNS, *(_TIMED if is_timed else _PROJECTED)]
    return filled_columns([*headers, "operator", "modules", "run"], rows)


def _timed(run: LoggedRegion) -> list[str]:
    one_call = map(digits, (run.eager_us, run.time_us, run.floor_us))
    best = ""
    if run.switch_us and run.time_us and run.eager_us:
        best = run.best if beats(run.time_us, run.eager_us) else "a tie"
    # On a CPU only traffic is known, which most regions have too much of.
    limit = "" if "cpu" in run.caveats else "".join(run.implementation(run.best).limits[:1])
    gains = digits(run.switch_us), best, digits(run.new_kernel_us)
    return [*gains, *one_call, headroom_of(run), run.tier or "", limit]


def _model_facts(ranking: LoggedRanking, runs: Sequence[LoggedRegion]) -> Facts:
    facts, floors = Facts(), f"Their floors sum to {digits(ranking.regions_floor_us)} µs."
    if model_us := ranking.model_us:
        facts.append(("Model", f"{digits(model_us)} µs eager{_busy(ranking.model_busy_us)}."))
    facts += _compiled(ranking)
    if regions_us := ranking.regions_us:
        said = f"{counted(len(runs), 'region')}, {digits(regions_us)} µs eager when timed alone."
        own_us = ranking.own_us
        if own_us and abs(regions_us / own_us - 1) > _FAR:
            said += f" That is {regions_us / own_us:.0%} of the model's, so the savings are rough."
        facts.append(("Regions", f"{said} {floors}"))
    elif ranking.regions_floor_us:
        said = "That GPU is not here, so the regions are ranked by their floors alone."
        facts.append(("Projected", f"{said} {floors}"))
    facts += _phases(runs)
    if own := [run for run in runs if run.why_no_task]:
        names = ", ".join(run.region for run in own)
        facts.append(("No floor", f"{names}: {own[0].why_no_task}. No saving is counted there."))
    return facts


def _phases(runs: Sequence[LoggedRegion]) -> Facts:
    facts = Facts()
    for phase in sorted({run.phase for run in runs} - {""}, reverse=True):
        own = [run for run in runs if run.phase == phase]
        eager_us = sum(run.over_all_calls(run.eager_us) for run in own)
        floor_us = sum(run.over_all_calls(run.floor_us) for run in own)
        eager = f"{digits(eager_us)} µs eager, " if eager_us else ""
        said = f"{counted(len(own), 'region')}: {eager}{digits(floor_us)} µs at their floors."
        facts.append((phase.capitalize(), said))
    return facts


def _to_gain(ranking: LoggedRanking) -> Facts:
    if not (regions_us := ranking.regions_us):
        return []
    switch, kernel = (digits(us) or "0" for us in (ranking.switch_us, ranking.new_kernel_us))
    gain = f"{switch} µs with existing kernels, and at most {kernel} µs more with new ones."
    own_us = ranking.own_us
    if own_us and regions_us > own_us:
        gain += f" That is {own_us / regions_us:.0%} of the rows', to fit the model's time."
    compiled_us = ranking.compiled_busy_us or ranking.compiled_us
    if compiled_us and ranking.regions_floor_us:
        left = digits(max(0, compiled_us - ranking.regions_floor_us)) or "0"
        gain += f" After torch.compile, {left} µs are left above these regions' floors."
    return [("To gain", gain)]


def _facts(ranking: LoggedRanking, every: Sequence[LoggedRegion]) -> Facts:
    runs = in_rank_order(every)
    facts = (trace_facts if ranking.trace_device else _model_facts)(ranking, runs)
    facts += _to_gain(ranking)
    facts += _applied(ranking)
    minor = [run for run in runs if run.timed and run.incumbent != ranking.incumbent]
    if minor:
        facts.append(
            ("Eager only", f"{counted(len(minor), 'region')}, too small to change the ranking.")
        )
    if ranking.regions_us and (tried := ranking.incumbent) != "all":
        facts.append(("Tried", f"incumbent={tried} alone. Another standard tool may be faster."))
    untried = {name for run in runs for name in run.untried}
    if untried:
        facts.append(("Untried", f"{', '.join(sorted(untried))}. A region's run says why."))
    return facts + [("Other cut", _other_cut(each)) for each in contests_in(every) if each.other]


def _other_cut(contest: Contest) -> str:
    """Says what the cut that was dropped would have taken, with each region's best kernel."""
    regions = ", ".join(
        f"{each.region} ({each.best or 'no time'}, run {short_id(each)})" for each in contest.other
    )
    how = "as one region" if contest.is_split else "split up, with a part as a product's epilogue"
    other_us, kept_us = cut_us(contest.other), cut_us(contest.kept)
    said = f"{digits(other_us)} µs against {digits(kept_us)}"
    said = said if math.isfinite(other_us + kept_us) else "it could not be compared"
    return f"{contest.pattern} {how}: {said}. Its regions are {regions}."


def _busy(busy_us: float | None) -> str:
    return f", with kernels running for {digits(busy_us)} µs" if busy_us else ""


def _compiled(ranking: LoggedRanking) -> Facts:
    if not (us := ranking.compiled_us):
        return []
    busy = _busy(ranking.compiled_busy_us)
    return [("Compiled", f"{digits(us)} µs with torch.compile of the whole model{busy}.")]


def _applied(ranking: LoggedRanking) -> Facts:
    us, eager_us = ranking.applied_us, ranking.applied_eager_us
    if not (us and eager_us):
        return []
    said = f"{digits(us)} µs, {times(eager_us / us)} as fast as eager's {digits(eager_us)} µs"
    return [("Applied", f"{said}{_busy(ranking.applied_busy_us)}.")]
