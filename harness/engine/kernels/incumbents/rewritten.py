"""The reference in its cheapest order, with torch's best call for each pattern, and compiled."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator

from harness.engine.graph.counting import count_version
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.patterns import with_options
from harness.engine.graph.patterns.product import NARROW
from harness.engine.graph.planning import Plans, plans_of
from harness.engine.graph.plans.rearranging import laid_out, merged, without_updates
from harness.engine.graph.plans.rolling import rolled
from harness.engine.graph.rewriting import Choice, Rewritten, Unwritten, families_in, rewrite
from harness.engine.graph.versions import Version
from harness.engine.kernels.implementation import Implementation, NotApplicable, Problem
from harness.engine.kernels.programs import implementation_of
from harness.engine.kernels.recorded import Shortfall, too_wide

# The option's name for each of `Plans`' versions, and for each rearrangement.
_PLANS = {"plan": "fastest", "least_work": "least"}
_SPELLINGS = {"pure": without_updates, "rolled": rolled}  # whose patterns get each option again
_REARRANGEMENTS = {"merged": merged, "layout": laid_out}

# It gives the version to write, with or without fp32 intermediates.
Versions = Callable[[bool], Version | None]


def implementations(problem: Problem) -> Iterator[Implementation]:
    """Yields the plans, the reference's own order, and then rearrangements of the likelier one."""
    recorded, tried = problem.recorded, _Attempts(problem)
    base: tuple[Version, Choice] | None = None
    for name, role in _PLANS.items() if not problem.built_in else ():
        version = getattr(recorded.plans, role)
        if version and (name == "plan" or version is not recorded.plans.fastest):
            settled = yield from tried.each_option(name, functools.partial(tried.plan, role))
            base = base or ((version, settled) if tried.has_right(name) else None)
    settled = yield from tried.each_option("", _only(recorded))
    version, settled = base or (recorded, settled)
    for name, respell in _SPELLINGS.items() if not problem.built_in else ():
        with contextlib.suppress(Mismatch):
            if version.can_change and (other := respell(version)):
                choice = yield from tried.each_option(name, _only(other))
                version, settled = (other, choice) if tried.has_right(name) else (version, settled)
    for name, rearrange in _REARRANGEMENTS.items() if not problem.built_in else ():
        with contextlib.suppress(Mismatch):
            if version.can_change and (other := rearrange(version)):
                yield from tried.attempt(name, None, settled, _only(other))
    if not tried.names:
        has_any = any(with_options(recorded.patterns, problem.device))
        usual = "its products run in its inputs' precision already"
        usual = usual if has_any else "it has no pattern to rewrite"
        raise NotApplicable(tried.why or recorded.graph.obstacle or usual)


def _only(version: Version) -> Versions:
    return lambda in_fp32: version


class _Attempts:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._sources: set[str] = set()
        self.names: list[str] = []
        self.why = ""
        self._unwritten: dict[str, Unwritten] = {}  # the first obstacle of each kind of pattern

    def plan(self, role: str, in_fp32: bool) -> Version | None:
        plans = self._plans_in_fp32 if in_fp32 else self._problem.recorded.plans
        version: Version | None = getattr(plans, role)
        return version

    @functools.cached_property
    def _plans_in_fp32(self) -> Plans:
        recorded = self._problem.recorded
        return plans_of(recorded, count_version(recorded), in_fp32=True)

    def has_right(self, stem: str) -> bool:
        own = (name for name in self.names if name.startswith(f"rewritten.{stem}"))
        return any(map(self._problem.is_right, own))

    def each_option(self, stem: str, versions: Versions) -> Generator[Implementation, None, Choice]:
        """Tries each option of one family of patterns, and takes a right one on to the next."""
        problem, version, settled = self._problem, versions(False), Choice()
        assert version
        before = len(self.names)
        for family, options in families_in(version.patterns, problem.device).items():
            names = {option: f"{stem}_{option}" if stem else option for option in options}
            for option, name in names.items():
                yield from self.attempt(name, option, settled.taking(family, option), versions)
            if right := [e for e, name in names.items() if problem.is_right(f"rewritten.{name}")]:
                settled = settled.taking(family, right[0])
        if any(map(problem.is_right, self.names[before:])):
            return settled
        plain = Choice(only_products=True)
        yield from self.attempt(stem or NARROW, None if stem else NARROW, plain, versions)
        return plain

    def attempt(
        self, own_name: str, option: str | None, choice: Choice, versions: Versions
    ) -> Iterator[Implementation]:
        """Yields a rewrite that uses the option. If that is wrong, tries fp32 intermediates."""
        problem, name = self._problem, f"rewritten.{own_name}"
        for in_fp32 in (False, True):
            if (version := versions(in_fp32)) is None:
                return
            try:
                each = dataclasses.replace(choice, in_fp32=in_fp32)
                written = rewrite(version.graph, version.patterns, each, problem.device)
                self.why = self.why or next((e.why for e in written.unwritten.values()), "")
                self._unwritten = written.unwritten | self._unwritten
                is_used = option is None or option in written.options
                implementation = self._implementation(name, version, written) if is_used else None
            except Mismatch as why:
                self.why = self.why or str(why)
                return
            if implementation:
                self.names.append(name)
                yield implementation
            if problem.is_right(name):
                return

    def _implementation(
        self, name: str, version: Version, written: Rewritten
    ) -> Implementation | None:
        """Returns None if the same source has been tried. A plan with no pattern keeps its own."""
        program = written.program if written.done or not version.program else version.program
        if program.source in self._sources:
            return None
        self._sources.add(program.source)
        unwritten = {kind: self._unwritten[kind] for kind in written.unwritten}
        return dataclasses.replace(
            implementation_of(name, program, version),
            shortfall=Shortfall(unwritten, too_wide(version.graph, written.wide)),
            is_attempt=True,
            version=version if version.program else None,
        )
