"""What changed between two runs, and over many such pairs."""

import dataclasses
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from harness.analysis.compare.intervals import Ratio, ratio_of
from harness.analysis.compare.pairing import UNSET, Pairing, differing_params, other_instruments
from harness.core.figures import short_id
from harness.core.measurement import Measurement
from harness.core.results import BAD_STATUSES, CANDIDATE, Result, by_incumbent, results_of
from harness.core.run import Run
from harness.core.settings import VARIABLE
from harness.core.user_tags import is_users
from harness.system.errors import BadInput

Read = Callable[[Run], Measurement | None]
# Caveats that put a time itself in doubt.
_DISTURBANCES = ("throttled", "shared_gpu")
# Tags whose change could be taken for one in the compiler.
_PROVENANCE = ("harness.version", "harness.commit", "calibration", "source.sha256")


@dataclass(frozen=True)
class Row:
    """One implementation in one pair."""

    name: str
    old_us: float | None
    new_us: float | None
    ratio: Ratio | None
    change: str  # same, faster, slower or unclear. Without a ratio: broken or fixed
    gone: tuple[str, ...] = ()  # kernels
    added: tuple[str, ...] = ()


@dataclass(frozen=True)
class Pair:
    old: Run
    new: Run
    rows: list[Row]
    differences: dict[str, tuple[str, str]]
    warnings: list[str]
    # The best time of one run is that of an incumbent that the other did not try.
    other_winner: bool = False

    def as_run(self) -> Run:
        """Returns the new run, with the comparison among its metrics and tags."""
        metrics, tags = dict(self.new.metrics), self.new.tags | {"baseline": self.old.run_id}
        if self.old.tier:
            tags["baseline.tier"] = self.old.tier
        for row in self.rows:
            tags[f"{row.name}.change"] = row.change
            figures = {"baseline_us": row.old_us}
            if ratio := row.ratio:
                figures |= {"ratio": ratio.value, "ratio_low": ratio.low, "ratio_high": ratio.high}
            metrics |= {f"{row.name}.{key}": value for key, value in figures.items() if value}
        return dataclasses.replace(self.new, metrics=metrics, tags=tags)


@dataclass(frozen=True)
class Comparison:
    pairing: Pairing
    pairs: list[Pair]
    threshold: float

    @property
    def rows(self) -> list[Row]:
        return [row for pair in self.pairs for row in pair.rows]

    @property
    def geometric_means(self) -> dict[str, float]:
        """The geometric mean of each implementation's ratios.

        Under "all" is that of every ratio.
        """
        ratios = defaultdict(list)
        for row in self.rows:
            if row.ratio:
                ratios[row.name].append(row.ratio.value)
        if len(ratios) > 1:
            ratios["all"] = [value for values in ratios.values() for value in values]
        return {name: statistics.geometric_mean(values) for name, values in ratios.items()}

    @property
    def slower(self) -> bool:
        return any(row.change == "slower" for row in self.rows)

    @property
    def broken(self) -> bool:
        """Whether something that had a time has none now."""
        lost = any(run.status == "failed" for run in self.pairing.new_only)
        return lost or any(row.change == "broken" for row in self.rows)

    @property
    def no_slower(self) -> bool:
        """Whether a slowdown is ruled out everywhere, which is more than none being found."""
        highs = [row.ratio.high for row in self.rows if row.ratio]
        return bool(highs) and max(highs) < 1 + self.threshold and not self.broken


def compare(pairing: Pairing, read: Read, threshold: float) -> Comparison:
    pairs = [_pair(old, new, read(old), read(new), threshold) for old, new in pairing.pairs]
    return Comparison(pairing, pairs, threshold)


def _pair(
    old: Run, new: Run, then: Measurement | None, now: Measurement | None, threshold: float
) -> Pair:
    for run, measurement in ((old, then), (new, now)):
        if run.timed and not measurement:
            raise BadInput(f"the samples of run {run.run_id} are gone. Replay it for new ones.")
    before, after = (by_incumbent(results_of(each)) if each else {} for each in (then, now))
    rows = []
    for name in before | after:
        one, other = before.get(name), after.get(name)
        old_us, new_us = (each.time_us if each else None for each in (one, other))
        if then and now and one and other and old_us and new_us:
            ratio = ratio_of(one, other, then, now)
            kernels = _only_in(one, other), _only_in(other, one)
            rows.append(Row(name, old_us, new_us, ratio, ratio.change(threshold), *kernels))
        elif old_us and _went_wrong(other, new):
            rows.append(Row(name, old_us, None, None, "broken"))
        elif new_us and _went_wrong(one, old):
            rows.append(Row(name, None, new_us, None, "fixed"))
    # The measurements have the variables, even of a run that did not log them as params.
    params = {k: v for k, v in differing_params(old, new).items() if not k.startswith(VARIABLE)}
    differences = params | _user_tags(old, new) | _other_provenance(old, new)
    if then and now:
        differences |= _other_differences(old, new, then, now)
    lone = _tried_alone(before, after), _tried_alone(after, before)
    warnings = _warnings(old, new) + _incumbent_warnings(old, new, *lone)
    other_winner = old.tags.get("best") in lone[0] or new.tags.get("best") in lone[1]
    return Pair(old, new, rows, differences, warnings, other_winner)


def _tried_alone(one: dict[str, Result], other: dict[str, Result]) -> list[str]:
    """Returns the incumbents that have a time in one run, and that the other left out."""
    tried = {name for name, each in other.items() if each.status != "skipped"}
    timed = [name for name, each in one.items() if each.time_us and name != CANDIDATE]
    return [name for name in timed if other and name not in tried]


def _incumbent_warnings(old: Run, new: Run, gone: list[str], added: list[str]) -> list[str]:
    warnings, lone = [], {"old": ", ".join(gone), "new": ", ".join(added)}
    sides = [f"only the {side} run timed {names}" for side, names in lone.items() if names]
    if which := ", and ".join(sides):
        warnings.append(f"The incumbents differ: {which}. That is no change in speed.")
    for key in _other_provenance(old, new):
        if key not in _PROVENANCE:
            warnings.append(f"The code of {key.partition('.')[0]} differs between these runs.")
    return warnings


def _went_wrong(result: Result | None, run: Run) -> bool:
    return result.status in BAD_STATUSES if result else run.status == "failed"


def _only_in(one: Result, other: Result) -> tuple[str, ...]:
    def launched(result: Result) -> list[str]:
        return [re.sub(r" ×1$", "", f"{each.name} ×{each.launches:g}") for each in result.kernels]

    return tuple(name for name in launched(one) if other.kernels and name not in launched(other))


def _other_differences(
    old: Run, new: Run, then: Measurement, now: Measurement
) -> dict[str, tuple[str, str]]:
    def facts(run: Run, measurement: Measurement) -> dict[str, str]:
        return {
            "physical device": measurement.platform.device.identity,
            "floor": f"{run.floor_us:.4g} µs",
            **{key: text for key, text in run.tags.items() if key.endswith(".backend")},
            **{f"${name}": text for name, text in measurement.variables.items()},
        }

    one, other = facts(old, then), facts(new, now)
    values = {key: (one.get(key, UNSET), other.get(key, UNSET)) for key in one | other}
    return {key: both for key, both in values.items() if both[0] != both[1]}


def _user_tags(old: Run, new: Run) -> dict[str, tuple[str, str]]:
    names = sorted(filter(is_users, old.tags | new.tags))
    values = {f"tags.{k}": (old.tags.get(k, UNSET), new.tags.get(k, UNSET)) for k in names}
    return {key: both for key, both in values.items() if both[0] != both[1]}


def _other_provenance(old: Run, new: Run) -> dict[str, tuple[str, str]]:
    of_incumbents = [key for key in new.tags if key.endswith((".version", ".sha256"))]
    keys = [*_PROVENANCE, *of_incumbents]
    values = {key: (old.tags.get(key, ""), new.tags.get(key, "")) for key in keys}
    values["harness.version"] = _version_of(old), _version_of(new)
    if "task.sha256" in old.params:  # which says the same
        del values["source.sha256"]
    return {key: both for key, both in values.items() if all(both) and both[0] != both[1]}


def _version_of(run: Run) -> str:
    return run.tags.get("harness.version", "0.1.0")  # the one release that did not log it


def _warnings(old: Run, new: Run) -> list[str]:
    warnings = [
        f"These times come from different {key}s: {one} and {other}."
        for key, (one, other) in other_instruments(old, new).items()
    ]
    changed = _other_provenance(old, new)
    if changed.keys() & {"harness.version", "harness.commit"}:
        warnings.append(
            "The harness differs between these runs, so a change may be its own and not the "
            "compiler's. Replay the old run to rule that out."
        )
    if "source.sha256" in changed:
        warnings.append("The built-in task's code differs between these runs.")
    if "calibration" in changed and old.tier != new.tier:
        warnings.append("The floors come from different calibrations, which can move a tier.")
    for run in (old, new):
        disturbed = [caveat for caveat in run.caveats if caveat in _DISTURBANCES]
        warnings += [f"Run {short_id(run)} has the caveat {caveat}." for caveat in disturbed]
    return warnings
