"""Which kernel libraries fit a task, and the trial of one."""

from collections.abc import Sequence

from harness.core.events import Need
from harness.core.measurement import Libraries
from harness.core.request import EVERY_LIBRARY
from harness.engine.kernels.candidates._forms import installed_version
from harness.engine.kernels.implementation import NotApplicable
from harness.engine.kernels.libraries import library_named, library_names
from harness.engine.kernels.offers import Offers
from harness.engine.trials.bench import Bench
from harness.engine.trials.log import TrialLog


def libraries_among(incumbents: Sequence[str], own: Sequence[str]) -> list[str]:
    """Returns the libraries that were asked for, less those whose name the user's `own` take."""
    is_every = EVERY_LIBRARY in incumbents
    return [
        each for each in library_names() if (is_every or each in incumbents) and each not in own
    ]


def report_libraries(
    bench: Bench, log: TrialLog, names: list[str], asked: Sequence[str], is_gradient: bool
) -> None:
    """Logs which libraries fit. One that does not gets a row only if it was `asked` for by name."""
    offers, fitting, missing = Offers(bench.problem(), is_gradient), [], []
    has_any = False
    for name in names:
        with bench.isolated("preparing", name):
            for call in offers.unused_by(name):
                missing.append(f"{name}_{call}")
                bench.skip(missing[-1], "it would fit, but the harness cannot call it yet")
            try:
                offer = offers.of(name)
            except NotApplicable:
                if name in asked:
                    raise
                continue
            library, has_any = library_named(name), True
            if library.is_installed:
                fitting.append(name)
                continue
            if offer.is_notable:
                missing.append(name)
            how = f"Add env=libraries, or run: pip install {library.package}"
            raise NotApplicable(f"it would fit, but is not installed. {how}")
    if EVERY_LIBRARY in asked and len(asked) == 1 and not has_any:
        bench.skip(EVERY_LIBRARY, "no kernel library fits this task on this device")
    log.libraries(Libraries(tuple(fitting), tuple(missing)))


def time_library(bench: Bench, log: TrialLog, name: str, is_gradient: bool) -> None:
    log.report(name, version=installed_version(library_named(name).module), is_library=True)
    implementation = None
    with bench.isolated("preparing", name):
        offer = Offers(bench.problem(), is_gradient).of(name)
        log.report(name, untimed=offer.untimed)
        with bench.building(name, Need.NOTHING):
            library_named(name).load()
        with bench.building(name):
            implementation = offer.build()
    if implementation:
        bench.check(implementation)
    bench.time([name])
