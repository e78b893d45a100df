"""One chart, by default on logarithmic axes: bands, lines and marks, with a legend beside it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from harness.report.templates import render
from harness.system.text import shortened

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b")
TIER_COLOURS = {"T4": "#e9f1e9", "T3": "#fbf6dc", "T2": "#fde9d7", "T1": "#fadcdc"}
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 480, 60, 370
_LABEL_CHARACTERS = 40
_MOST_TICKS = 8

Spot = tuple[float, float]


@dataclass(frozen=True)
class Series:
    spots: Sequence[Spot]
    label: str = ""  # empty: not in the legend
    colour: str = "#222"
    line: str = ""  # solid, dashed, or empty for none
    mark: str = "dot"  # dot, ring, or empty for none


@dataclass(frozen=True)
class Band:
    """The area between two lines."""

    lower: Sequence[Spot]
    upper: Sequence[Spot]
    tier: str


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    wanted: Sequence[float] = ()  # ticks, if there is room for them
    is_linear: bool = False
    least_step: float = 0  # between a linear axis's ticks

    def share(self, value: float) -> float:
        if self.is_linear:
            return (value - self.low) / (self.high - self.low)
        return math.log(value / self.low) / math.log(self.high / self.low)

    @property
    def ticks(self) -> list[float]:
        if self.is_linear:
            rough = max((self.high - self.low) / _MOST_TICKS, self.least_step)
            power = 10.0 ** math.floor(math.log10(rough))
            step = next(each * power for each in (1, 2, 5, 10) if each * power >= rough)
            every = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
            return [each * step for each in every]
        shares = sorted(map(self.share, set(self.wanted)))
        if shares and all(b - a > 0.11 for a, b in itertools.pairwise(shares)):
            return sorted(set(self.wanted))
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for digits in (range(1, 10), (1, 2, 5), (1, 3), (1,)):
            values = [
                d * 10.0**p for p in powers for d in digits if self.low <= d * 10.0**p <= self.high
            ]
            if len(values) <= _MOST_TICKS and (len(digits) < 9 or self.high < 3 * self.low):
                break
        return values[:: math.ceil(len(values) / _MOST_TICKS) or 1]


def chart_svg(
    title: str,
    subtitle: str,
    x: Axis,
    y: Axis,
    series: Sequence[Series],
    bands: Sequence[Band] = (),
) -> str:
    def across(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * x.share(value), 1)

    def up(value: float) -> float:
        return round(_BOTTOM + (_TOP - _BOTTOM) * y.share(value), 1)

    def placed(spots: Sequence[Spot]) -> list[Spot]:
        return [(across(at), up(value)) for at, value in spots]

    return render(
        "chart.svg",
        title=shortened(title, 110),
        subtitle=shortened(subtitle, 110),
        left=_LEFT,
        right=_RIGHT,
        top=_TOP,
        bottom=_BOTTOM,
        x_title=x.title,
        y_title=y.title,
        x_ticks=[(across(tick), _tick(tick)) for tick in x.ticks],
        y_ticks=[(up(tick), _tick(tick)) for tick in y.ticks],
        bands=[
            (band.tier, TIER_COLOURS[band.tier], placed([*band.lower, *reversed(band.upper)]))
            for band in bands
        ],
        series=[(each, placed(each.spots)) for each in series],
        legend=[(each, _legend(each.label)) for each in series if each.label],
    )


def _legend(label: str) -> str:
    """Shortens a label in its middle, since a setting's value is at its end."""
    if len(label) <= _LABEL_CHARACTERS:
        return label
    head = _LABEL_CHARACTERS // 3
    return f"{label[:head]}…{label[head + 1 - _LABEL_CHARACTERS :]}"


def _tick(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e10 else f"{value:g}"
