"""One run in the terminal: a short table, the verdict, and what it means."""

from harness.core.ceilings import GIGA, TERA, US_PER_S
from harness.core.figures import digits, headroom_of, prefixed, shown_id, times
from harness.core.implementations import LoggedImplementation, implementations_in, incumbents_asked
from harness.core.logged_run import LoggedRun
from harness.core.logged_sweeps import LoggedRegion
from harness.core.results import SURE_TO_LOSE
from harness.core.run import Run
from harness.core.tiers import MARGINAL_FROM_US, OK_FROM_US, TIER_MEANINGS, tier_of
from harness.core.verdict import CAVEAT_MEANINGS
from harness.report.candidate import Statement, candidate_statements
from harness.report.console import Cell, print_facts, print_table, say, styled

Facts = list[tuple[str, Cell]]

FLOOR_ALONE = (
    "The floor assumes that every byte comes from HBM once. A kernel that reuses L2 can beat it."
)
# Over the bytes that the task needs. Below it, fusing is not what is missing.
_FUSABLE_TRAFFIC = 1.5
_SCALE = "T1 has the most speed left (10× or more), and T4 the least (under 2×)."
_BOUNDS = {
    "memory": "bound by memory",
    "compute": "bound by compute",
    "balanced": "balanced between memory and compute",
    "link": "bound by the link",
}
_SIZES = {
    "too_small": f"Too small for a benchmark: under {MARGINAL_FROM_US:g} µs, launch and ramp-up "
    "cap even the best kernel.",
    "marginal": f"Marginal for a benchmark: the floor is under {OK_FROM_US:g} µs.",
}


def print_run(stored: Run, best_kernel: str | None = None) -> None:
    run = LoggedRun.of(stored)
    where = run.place if run.floor_us else run.device
    say(f"{run.name} on {where}" if where else run.name, "bold")
    if run.unit == "link_bytes":
        say("Projected. The task spans several GPUs, so there is no time and no tier.")
    elif why := LoggedRegion.of(stored).why_no_task:
        say(f"It is no task and has no floor, since {why}.")
    elif run.status == "projected" and run.incumbent == "none":
        say("Nothing was timed, so there is no tier.")
    elif run.status == "projected":
        say("Projected from the datasheet. That GPU is not here, so there is no time and no tier.")
    elif run.device:
        tools = {"torch": run.torch, "triton": run.triton, "timer": run.timer}
        say(", ".join(f"{name} {text}" for name, text in tools.items() if text))
    say()
    headers, rows = implementation_table(run)
    if rows:
        print_table(headers, rows, figures=headers[1:-1])
        say()
    best: Facts = [("Best so far", best_kernel)] if best_kernel else []
    print_facts([*run_facts(run), *best, ("Run", shown_id(run) or "not saved")])


def implementation_table(run: LoggedRun) -> tuple[list[str], list[list[Cell]]]:
    implementations = implementations_in(run)
    first = "implementation" if any(each.is_candidate for each in implementations) else "incumbent"
    figures = ["time µs", "over floor", "noise", "kernels", "gaps µs", "traffic", "compile s"]
    shown = [each for each in implementations if each.status != "skipped" or not run.time_us]
    return [first, *figures, ""], [_row(run, each) for each in shown]


def run_facts(stored: Run) -> Facts:
    run = LoggedRun.of(stored)
    judged = as_facts(candidate_statements(run))
    return [*judged, *_verdict(run), *floor_facts(run), *_problems(run)]


def as_facts(statements: list[Statement]) -> Facts:
    return [(label, styled(text, "red" if bad else "")) for label, text, bad in statements]


def floor_facts(run: LoggedRun) -> Facts:
    facts = Facts()
    if run.floor_us:
        alone = "" if run.tier or run.candidate.time_us else f" {FLOOR_ALONE}"
        bound = _BOUNDS.get(run.bound or "", "as given")
        facts.append(("Floor", f"{digits(run.floor_us)} µs, {bound}.{alone}"))
        facts += _reachable(run) + _memory_floor(run) + _compute_floor(run)
        if run.link_floor_us is not None:
            facts.append(("Link", f"{digits(run.link_floor_us)} µs"))
    if run.work_source not in ("", "declared"):
        order = ""
        if run.flops_as_written:
            written = prefixed(run.flops_as_written, "FLOP")
            order = f", in a cheaper order. As it is written, it has {written}"
        facts.append(("Work", f"Counted from the reference{order}."))
    facts += [("Waste", styled(f"{each}.", "yellow")) for each in run.waste]
    if size := _SIZES.get(run.size):
        facts.append(("Size", size))
    return facts + [
        ("Caveat", styled(f"{name}: {CAVEAT_MEANINGS.get(name, '')}", "yellow"))
        for name in run.caveats
    ]


def _reachable(run: LoggedRun) -> Facts:
    if not (run.why_unreachable and run.reachable_us):
        return []
    said = f"{digits(run.reachable_us)} µs, since {run.why_unreachable}."
    for name, time_us in (("The best", run.time_us), ("The candidate", run.candidate.time_us)):
        said += f" {name} takes {times(time_us / run.reachable_us)} that." if time_us else ""
    return [("Reachable", said)]


def _memory_floor(run: LoggedRun) -> Facts:
    if not (run.memory_floor_us and run.bytes):
        return []
    ceiling = prefixed(run.bytes / run.memory_floor_us * US_PER_S, "B/s")
    line = _floor_line(run, run.memory_floor_us, prefixed(run.bytes, "B"), ceiling)
    if run.time_us and run.gbps:
        line += f". Reached {prefixed(run.gbps * GIGA, 'B/s')}, {run.memory_pct:.1f}%"
    return [("Memory", line)]


def _compute_floor(run: LoggedRun) -> Facts:
    if not (run.compute_floor_us and run.flops):
        return []
    # A task's matrix and vector FLOPs each have a peak of their own.
    rate = prefixed(run.flops / run.compute_floor_us * US_PER_S, "FLOP/s")
    ceiling = "peak" if run.task else rate
    line = _floor_line(run, run.compute_floor_us, prefixed(run.flops, "FLOP"), ceiling)
    if run.time_us and run.tflops:
        line += f". Reached {prefixed(run.tflops * TERA, 'FLOP/s')}, {run.compute_pct:.1f}%"
    return [("Compute", line)]


def _floor_line(run: LoggedRun, floor_us: float, work: str, ceiling: str) -> str:
    return f"{digits(floor_us)} µs for {work} at {ceiling} ({run.ceilings})"


def _row(run: LoggedRun, logged: LoggedImplementation) -> list[Cell]:
    if logged.status != "ok":
        mark, style = logged.status, "red"
    elif logged.time_us == run.time_us and not logged.is_candidate:
        mark, style = "best", "bold"
    else:
        mark, style = "", ""
    cells = [
        logged.name,
        digits(logged.time_us),
        times(logged.time_us / run.floor_us) if logged.time_us and run.floor_us else "",
        "" if logged.noise_pct is None else f"±{logged.noise_pct:.1f}%",
        f"{logged.kernels:g}" if logged.kernels else "",
        digits(logged.gap_us, 2),
        f"{logged.moved_bytes / run.bytes:.1f}×" if logged.moved_bytes and run.bytes else "",
        digits(logged.compile_s, 2),
        mark,
    ]
    return [styled(cell, style) for cell in cells]


def _verdict(run: LoggedRun) -> Facts:
    if not run.tier:
        return [("Failed", styled(run.error, "red"))] if run.error else []
    facts: Facts = [("Tier", _headline(run)), ("", _SCALE)]
    if run.beats_torch:
        after_torch = f"{run.torch_tier}, headroom {times(run.torch_headroom)}"
        facts.append(("Torch alone", f"{after_torch}, by {run.torch_best}."))
    if untimed := run.implementation(run.best).untimed:
        facts.append(("Untimed", f"{run.best}: {untimed}, which a server does once."))
    facts += _untried(run)
    if run.likely_us and run.floor_us:
        likely = f"{run.likely_tier}, headroom {times(run.likely_us / run.floor_us)}"
        evidence = f"plain calls of the same sizes take {digits(run.likely_us)} µs"
        facts.append(("Likely", f"{likely}: {evidence}."))
    if run.why:
        facts.append(("Why", f"{run.best}: {run.why}"))
    if (tried := run.incumbent) == "quick" and _is_sure_t4(run):
        facts.append(("Tried", "incumbent=quick stops at T4, so the headroom may be lower still."))
    elif tried not in ("all", "quick") and not _is_sure_t4(run):
        every = ",".join(incumbents_asked(run))
        facts.append(("Tried", f"incumbent={every} alone. Another standard tool may be faster."))
    if run.library_call:
        facts.append(("Library", f"{run.library_call}, which matches the reference"))
    for each in implementations_in(run) if tried == "quick" else ():
        if each.status == "skipped" and each.reason.startswith(SURE_TO_LOSE):
            facts.append(("Skipped", f"{each.name} was {each.reason}."))
    if run.patterns:
        facts.append(("Patterns", ", ".join(run.patterns)))
    return facts


def _is_sure_t4(run: LoggedRun) -> bool:
    return run.tier == "T4" and "avoidable_work" not in run.caveats


def _untried(run: LoggedRun) -> Facts:
    # A library has a row, which says how to get it.
    reasons = {name: run.implementation(name).reason for name in run.untried}
    said = [f"{name}: {reason}" for name, reason in reasons.items() if reason]
    if patterns := [name for name, reason in reasons.items() if not reason]:
        said.insert(0, f"torch's best call for its {' and '.join(patterns)}.")
    return [("Untried", each) for each in said]


def _headline(run: LoggedRun) -> Cell:
    if "wrong_floor" in run.caveats:
        return styled("None can be given: the floor is wrong.", "bold red")
    headline = styled(f"{run.tier}, headroom {headroom_of(run)}.", "bold cyan")
    if run.why_unreachable and run.time_us and run.reachable_us:
        over = run.time_us / run.reachable_us
        said = f" Against what a kernel can reach, it is {tier_of(over)}, at {times(over)}."
        return headline + styled(said, "not bold default")
    if _fits_its_tier(run):
        return headline + styled(f" {TIER_MEANINGS[run.tier or '']}", "not bold default")
    return headline


def _fits_its_tier(run: LoggedRun) -> bool:
    """Says whether what is usual for the tier agrees with what this run showed."""
    if set(run.caveats) & {"launch_bound", "serial_chain", "upper_bound", "avoidable_work"}:
        return False
    best = run.implementation(run.best)
    if best.limits and (best.kernels == 1 or best.limits[0] != "rereads"):
        return False  # its own cure is known
    moved, needed, launches = best.moved_bytes, run.bytes, best.kernels
    can_fuse = launches != 1 and bool(moved and needed and moved > _FUSABLE_TRAFFIC * needed)
    return can_fuse == (run.tier == "T1")


def _problems(run: LoggedRun) -> Facts:
    facts: Facts = [("Warning", line) for line in run.warnings]
    for each in implementations_in(run) if run.time_us else ():
        if each.status not in ("ok", "skipped") and not each.is_candidate:
            reason = each.reason.partition("\n")[0][:300]
            facts.append((each.status.capitalize(), styled(f"{each.name}: {reason}", "red")))
    return facts
