"""One run in the terminal: a short table, the verdict, and what it means."""

from harness.core.ceilings import GIGA, TERA, US_PER_S
from harness.core.results import CANDIDATE, shown_names
from harness.core.run import Run
from harness.core.tiers import MARGINAL_FROM_US, OK_FROM_US, TIER_MEANINGS
from harness.core.verdict import CAVEAT_MEANINGS
from harness.report.candidate import Statement, candidate_statements
from harness.report.console import Cell, print_facts, print_table, say, styled
from harness.report.figures import digits, prefixed, times

Facts = list[tuple[str, Cell]]

FLOOR_ALONE = "A floor is not a wall: cache reuse or a better layout can beat it."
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
    names = _names(run)
    first = "implementation" if CANDIDATE in names else "incumbent"
    figures = ["time µs", "over floor", "noise", "kernels", "gaps µs", "traffic", "compile s"]
    return [first, *figures, ""], _rows(run, names)


def run_facts(run: Run) -> Facts:
    problems = _problems(run, [name for name in _names(run) if name != CANDIDATE])
    return [*as_facts(candidate_statements(run)), *_verdict(run), *floor_facts(run), *problems]


def _names(run: Run) -> list[str]:
    return shown_names([key.removesuffix(".status") for key in run.tags if key.endswith(".status")])


def as_facts(statements: list[Statement]) -> Facts:
    return [(label, styled(text, "red" * bad)) for label, text, bad in statements]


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
        ceiling = "their roofs"  # matrix and vector FLOPs each have their own
    line = f"{digits(us)} µs for {prefixed(amount, unit)} at {ceiling} ({run.tags['ceilings']})"
    if run.time_us:
        rate = run.metrics["gbps"] * GIGA if unit == "B" else run.metrics["tflops"] * TERA
        share = run.metrics[f"{label.lower()}_pct"]
        line += f". Reached {prefixed(rate, f'{unit}/s')}, {share:.1f}%"
    return line


def _rows(run: Run, names: list[str]) -> list[list[Cell]]:
    def time_us(name: str) -> float:
        return run.metrics.get(f"{name}.time_us", float("inf"))

    rows = []
    for name in sorted(names, key=lambda name: (time_us(name), name)):
        status, figure = run.tags[f"{name}.status"], run.metrics.get
        if status == "skipped" and run.time_us:
            continue
        is_best = time_us(name) == run.time_us and name != CANDIDATE
        timed, noise = figure(f"{name}.time_us"), figure(f"{name}.noise_pct")
        cells = [
            name,
            digits(timed),
            times(timed and run.floor_us and timed / run.floor_us),
            "" if noise is None else f"±{noise:.1f}%",
            f"{figure(f'{name}.kernels', 0):g}".removeprefix("0"),
            digits(figure(f"{name}.gap_us"), 2),
            _traffic(run, name),
            digits(figure(f"{name}.compile_s"), 2),
            "best" if is_best else "" if status == "ok" else status,
        ]
        style = "bold" if is_best else "" if status == "ok" else "red"
        rows.append([styled(cell, style) for cell in cells])
    return [list(row) for row in rows]


def _traffic(run: Run, name: str) -> str:
    """The bytes that an implementation moves, over the least possible."""
    moved, least = run.metrics.get(f"{name}.bytes"), run.metrics.get("bytes")
    return f"{moved / least:.1f}×" if moved and least else ""


def _verdict(run: Run) -> Facts:
    if not run.tier:
        return [("Failed", styled(run.tags["error"], "red"))] if "error" in run.tags else []
    bounded = "at most " if "incumbent_failed" in run.caveats else ""
    headline = styled(f"{run.tier}, headroom {bounded}{times(run.headroom)}.", "bold cyan")
    facts: Facts = [("Tier", headline + styled(f" {TIER_MEANINGS[run.tier]}", "not bold default"))]
    if why := run.tags.get("why"):
        facts.append(("Why", f"{run.tags['best']}: {why}"))
    if (tried := run.params["incumbent"]) == "quick" and run.tier == "T4":
        facts.append(("Tried", "incumbent=quick stops at T4, so the headroom may be lower still."))
    elif tried not in ("all", "quick") and run.tier != "T4":
        facts.append(("Tried", f"incumbent={tried} alone. Another standard tool may be faster."))
    if call := run.tags.get("library.call"):
        facts.append(("Library", f"{call}, which matches the reference"))
    return facts


def _problems(run: Run, names: list[str]) -> Facts:
    facts: Facts = [("Warning", line) for line in run.tags.get("warnings", "").splitlines()]
    for name in names if run.time_us else ():
        if (status := run.tags[f"{name}.status"]) not in ("ok", "skipped"):
            reason = run.tags.get(f"{name}.reason", "").partition("\n")[0][:300]
            facts.append((status.capitalize(), styled(f"{name}: {reason}", "red")))
    return facts
