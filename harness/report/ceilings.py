"""A device and its ceilings, or a roofline without a task, in the terminal."""

from harness.core.ceilings import GIGA, TERA
from harness.core.figures import digits, prefixed, times
from harness.core.logged_run import LoggedRun
from harness.core.run import Run
from harness.report.console import print_facts, print_table, say
from harness.report.verdict import Facts, floor_facts

_SIZES = {
    "processors": "{:g} SMs",
    "memory_gb": "{:.1f} GB of memory",
    "cache_mb": "{:g} MB of L2",
    "shared_kb": "{:g} KB of shared memory",
}
_CPU_SIZES = _SIZES | {"processors": "{:g} threads", "cache_mb": "{:g} MB of last-level cache"}
_RATES = {"_gbps": (GIGA, "B/s"), "_tflops": (TERA, "FLOP/s")}


def print_roofline(stored: Run) -> None:
    run = LoggedRun.of(stored)
    if run.floor_us:
        say(f"{run.dtype} on {run.place}", "bold")
        facts = Facts()
        if run.intensity:
            facts.append(("Intensity", f"{digits(run.intensity, 3)} FLOP/B"))
        if run.time_us:
            facts.append(("Time", f"{digits(run.time_us)} µs, {times(run.headroom)} the floor"))
        print_facts([*facts, *floor_facts(run)])
        return
    say(run.place, "bold")
    forms = _CPU_SIZES if run.device and not run.cuda else _SIZES
    sizes = [form.format(run.metrics[key]) for key, form in forms.items() if key in run.metrics]
    if described := ", ".join(filter(None, [run.architecture, *sizes])):
        say(described)
    say()
    rows = [
        (key.removesuffix(suffix), prefixed(value * scale, unit))
        for key, value in run.metrics.items()
        for suffix, (scale, unit) in _RATES.items()
        if key.endswith(suffix)
    ]
    print_table(("ceiling", run.ceilings), rows, figures=[run.ceilings])
    if caveats := floor_facts(run):
        print_facts(caveats)
