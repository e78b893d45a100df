"""A run's roofline plot, with every implementation on it."""

from harness.core.ceilings import GIGA, TERA, US_PER_S
from harness.core.figures import digits, times
from harness.core.implementations import implementations_in
from harness.core.logged_run import LoggedRun
from harness.core.run import Run
from harness.report.plots.chart import COLOURS, Axis, Series, chart_svg


def roofline_svg(stored: Run) -> str:
    """Returns the plot, or nothing for a floor that is given or that comes from a link."""
    run = LoggedRun.of(stored)
    floor_us, in_flops = run.floor_us, bool(run.flops)
    amount, scale = run.flops or run.bytes or 0, TERA if in_flops else GIGA
    if not floor_us or run.bound in (None, "link"):
        return ""

    def rate(us: float) -> float:
        return amount / us * US_PER_S / scale

    if run.intensity and run.compute_floor_us and run.memory_floor_us:
        at, peak = run.intensity, rate(run.compute_floor_us)
        slope = rate(run.memory_floor_us) / at
        x = Axis("intensity, FLOPs per byte", min(at, peak / slope) / 5, max(at, peak / slope) * 5)
        corners = [(x.low, x.low * slope), (peak / slope, peak), (x.high, peak)]
    else:
        # With FLOPs alone, or bytes alone, there is no intensity and only one peak.
        at, peak = amount / GIGA, rate(floor_us)
        x = Axis("GFLOP" if in_flops else "GB", at / 3, at * 3)
        corners = [(x.low, peak), (x.high, peak)]
    times_us = {each.name: each.time_us for each in implementations_in(run) if each.time_us}
    rates = [peak, rate(floor_us), *map(rate, times_us.values())]
    y = Axis("TFLOP/s" if in_flops else "GB/s", min(rates) / 2, max(rates) * 1.6)
    marks = [
        Series([(at, rate(us))], f"{name} {digits(us)} µs, {times(us / floor_us)}", COLOURS[i % 8])
        for i, (name, us) in enumerate(times_us.items())
    ]
    series = [
        *marks,
        Series([(at, rate(floor_us))], f"floor {digits(floor_us)} µs", mark="ring"),
        Series(corners, "roofline", line="solid", mark=""),
        Series([(at, y.low), (at, rate(floor_us))], colour="#999", line="dashed", mark=""),
    ]
    return chart_svg(run.name, f"{run.place}, {run.ceilings} ceilings", x, y, series)
