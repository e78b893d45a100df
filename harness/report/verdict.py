"""One run in the terminal: a short table, the verdict, and what it means."""

from harness.core.ceilings import GIGA, TERA, US_PER_S
from harness.core.figures import digits, headroom_of, prefixed, times
from harness.core.implementations import LoggedImplementation, implementations_in, incumbents_asked
from harness.core.results import SURE_TO_LOSE
from harness.core.run import Run
from harness.core.tiers import MARGINAL_FROM_US, OK_FROM_US, TIER_MEANINGS
from harness.core.verdict import CAVEAT_MEANINGS
from harness.report.candidate import Statement, candidate_statements
from harness.report.console import Cell, print_facts, print_table, say, styled

Facts = list[tuple[str, Cell]]

FLOOR_ALONE = (
    "The floor assumes that every byte comes from HBM once. A kernel that reuses L2 can beat it."
)
# Over the bytes that the task needs. Below it, fusing is not what is missing.
_FUSABLE_TRAFFIC = 1.5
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


def print_run(run: Run) -> None:
    params = run.params
    where = params.get("device") or (params.get("hardware") if run.floor_us else None)
    say(f"{run.name} on {where}" if where else run.name, "bold")
    if run.tags.get("unit") == "link_bytes":
        say("Projected. The task spans several GPUs, so there is no time and no tier.")
    elif run.status == "projected" and params["incumbent"] == "none":
        say("Nothing was timed, so there is no tier.")
    elif run.status == "projected":
        say("Projected from the datasheet. That GPU is not here, so there is no time and no tier.")
    elif "device" in params:
        say(", ".join(f"{k} {params[k]}" for k in ("torch", "triton", "timer") if k in params))
    say()
    headers, rows = implementation_table(run)
    if rows:
        print_table(headers, rows, figures=headers[1:-1])
        say()
    print_facts([*run_facts(run), ("Run", run.run_id or "not saved")])


def implementation_table(run: Run) -> tuple[list[str], list[list[Cell]]]:
    found = implementations_in(run)
    first = "implementation" if any(each.is_candidate for each in found) else "incumbent"
    figures = ["time µs", "over floor", "noise", "kernels", "gaps µs", "traffic", "compile s"]
    shown = [each for each in found if each.status != "skipped" or not run.time_us]
    return [first, *figures, ""], [_row(run, each) for each in shown]


def run_facts(run: Run) -> Facts:
    judged = as_facts(candidate_statements(run))
    return [*judged, *_verdict(run), *floor_facts(run), *_problems(run)]


def as_facts(statements: list[Statement]) -> Facts:
    return [(label, styled(text, "red" if bad else "")) for label, text, bad in statements]


def floor_facts(run: Run) -> Facts:
    metrics, facts = run.metrics, Facts()
    if run.floor_us:
        alone = "" if run.tier or "candidate.time_us" in metrics else f" {FLOOR_ALONE}"
        facts.append(
            (
                "Floor",
                f"{digits(run.floor_us)} µs, {_BOUNDS.get(run.bound or '', 'as given')}.{alone}",
            )
        )
        for label, amount, unit in (("Memory", "bytes", "B"), ("Compute", "flops", "FLOP")):
            if us := metrics.get(f"{label.lower()}_floor_us"):
                facts.append((label, _floor_line(run, label, metrics[amount], unit, us)))
        if "link_floor_us" in metrics:
            facts.append(("Link", f"{digits(metrics['link_floor_us'])} µs"))
    if run.tags.get("work", "declared") != "declared":
        facts.append(("Work", "Counted from the reference."))
    if size := _SIZES.get(run.tags.get("size", "")):
        facts.append(("Size", size))
    return facts + [
        ("Caveat", styled(f"{name}: {CAVEAT_MEANINGS.get(name, '')}", "yellow"))
        for name in run.caveats
    ]


def _floor_line(run: Run, label: str, amount: float, unit: str, us: float) -> str:
    ceiling = prefixed(amount / us * US_PER_S, f"{unit}/s")
    if label == "Compute" and "task" in run.params:
        ceiling = "peak"  # matrix and vector FLOPs each have their own
    line = f"{digits(us)} µs for {prefixed(amount, unit)} at {ceiling} ({run.tags['ceilings']})"
    if run.time_us:
        rate = run.metrics["gbps"] * GIGA if unit == "B" else run.metrics["tflops"] * TERA
        share = run.metrics[f"{label.lower()}_pct"]
        line += f". Reached {prefixed(rate, f'{unit}/s')}, {share:.1f}%"
    return line


def _row(run: Run, found: LoggedImplementation) -> list[Cell]:
    least_bytes = run.metrics.get("bytes")
    if found.status != "ok":
        mark, style = found.status, "red"
    elif found.time_us == run.time_us and not found.is_candidate:
        mark, style = "best", "bold"
    else:
        mark, style = "", ""
    cells = [
        found.name,
        digits(found.time_us),
        times(found.time_us / run.floor_us) if found.time_us and run.floor_us else "",
        "" if found.noise_pct is None else f"±{found.noise_pct:.1f}%",
        f"{found.kernels:g}" if found.kernels else "",
        digits(found.gap_us, 2),
        f"{found.moved_bytes / least_bytes:.1f}×" if found.moved_bytes and least_bytes else "",
        digits(found.compile_s, 2),
        mark,
    ]
    return [styled(cell, style) for cell in cells]


def _verdict(run: Run) -> Facts:
    if not run.tier:
        return [("Failed", styled(run.tags["error"], "red"))] if "error" in run.tags else []
    facts: Facts = [("Tier", _headline(run))]
    if (torch_best := run.tags.get("torch_best", run.tags["best"])) != run.tags["best"]:
        after_torch = f"{run.tags['torch_tier']}, headroom {times(run.metrics['torch_headroom'])}"
        facts.append(("Torch alone", f"{after_torch}, by {torch_best}."))
    if untimed := run.tags.get(f"{run.tags['best']}.untimed"):
        facts.append(("Untimed", f"{run.tags['best']}: {untimed}, which a server does once."))
    facts += _untried(run)
    if (likely_us := run.metrics.get("likely_us")) and run.floor_us:
        said = (
            f"{run.tags['likely_tier']}, headroom {times(likely_us / run.floor_us)}: plain calls "
        )
        facts.append(("Likely", f"{said}of the same sizes take {digits(likely_us)} µs."))
    if why := run.tags.get("why"):
        facts.append(("Why", f"{run.tags['best']}: {why}"))
    if (tried := run.params["incumbent"]) == "quick" and run.tier == "T4":
        facts.append(("Tried", "incumbent=quick stops at T4, so the headroom may be lower still."))
    elif tried not in ("all", "quick") and run.tier != "T4":
        every = ",".join(incumbents_asked(run))
        facts.append(("Tried", f"incumbent={every} alone. Another standard tool may be faster."))
    if call := run.tags.get("library.call"):
        facts.append(("Library", f"{call}, which matches the reference"))
    for each in implementations_in(run) if tried == "quick" else ():
        if each.status == "skipped" and each.reason.startswith(SURE_TO_LOSE):
            facts.append(("Skipped", f"{each.name} was {each.reason}."))
    if patterns := run.tags.get("rewritten.patterns"):
        facts.append(("Patterns", patterns.replace(",", ", ")))
    return facts


def _untried(run: Run) -> Facts:
    names = list(filter(None, run.tags.get("untried", "").split(",")))
    # A library has a row, which says how to get it.
    libraries = [name for name in names if f"{name}.reason" in run.tags]
    said = [f"{name}: {run.tags[f'{name}.reason']}" for name in libraries]
    if patterns := [name for name in names if name not in libraries]:
        said.insert(0, f"torch's best call for its {' and '.join(patterns)}.")
    return [("Untried", each) for each in said]


def _headline(run: Run) -> Cell:
    if "wrong_floor" in run.caveats:
        return styled("None can be given: the floor is wrong.", "bold red")
    headline = styled(f"{run.tier}, headroom {headroom_of(run)}.", "bold cyan")
    if _fits_its_tier(run):
        return headline + styled(f" {TIER_MEANINGS[run.tier or '']}", "not bold default")
    return headline


def _fits_its_tier(run: Run) -> bool:
    """Whether what is usual for the tier agrees with what this run showed."""
    if set(run.caveats) & {"launch_bound", "serial_chain", "upper_bound"}:
        return False
    moved, needed = run.metrics.get(f"{run.tags['best']}.bytes"), run.metrics.get("bytes")
    launches = run.metrics.get(f"{run.tags['best']}.kernels")
    can_fuse = launches != 1 and bool(moved and needed and moved > _FUSABLE_TRAFFIC * needed)
    return can_fuse == (run.tier == "T1")


def _problems(run: Run) -> Facts:
    facts: Facts = [("Warning", line) for line in run.tags.get("warnings", "").splitlines()]
    for each in implementations_in(run) if run.time_us else ():
        if each.status not in ("ok", "skipped") and not each.is_candidate:
            reason = each.reason.partition("\n")[0][:300]
            facts.append((each.status.capitalize(), styled(f"{each.name}: {reason}", "red")))
    return facts
