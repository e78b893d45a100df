"""A logged run's implementations, as records. A store may hold a run without its artifacts."""

from dataclasses import dataclass

from harness.core.results import CANDIDATE
from harness.core.run import Run


@dataclass(frozen=True)
class LoggedImplementation:
    name: str
    status: str
    reason: str
    why: str  # what holds it back
    limits: tuple[str, ...]
    untimed: str  # the set-up that a server would do once
    time_us: float | None
    noise_pct: float | None
    kernels: float | None
    gap_us: float | None
    moved_bytes: float | None
    compile_s: float | None

    @property
    def is_candidate(self) -> bool:
        return self.name == CANDIDATE


def implementation_named(run: Run, name: str) -> LoggedImplementation:
    """Reads one incumbent, backend or candidate. Its status is empty if the run lacks it."""
    return LoggedImplementation(
        name,
        status=run.tags.get(f"{name}.status", ""),
        reason=run.tags.get(f"{name}.reason", ""),
        why=run.tags.get(f"{name}.why", ""),
        limits=tuple(filter(None, run.tags.get(f"{name}.limits", "").split(","))),
        untimed=run.tags.get(f"{name}.untimed", ""),
        time_us=run.metrics.get(f"{name}.time_us"),
        noise_pct=run.metrics.get(f"{name}.noise_pct"),
        kernels=run.metrics.get(f"{name}.kernels"),
        gap_us=run.metrics.get(f"{name}.gap_us"),
        moved_bytes=run.metrics.get(f"{name}.bytes"),
        compile_s=run.metrics.get(f"{name}.compile_s"),
    )


def implementations_in(run: Run) -> list[LoggedImplementation]:
    """Returns a run's implementations, the fastest first.

    An incumbent with several backends is given as those.
    """
    names = [key.removesuffix(".status") for key in run.tags if key.endswith(".status")]
    leaves = (name for name in names if not any(other.startswith(f"{name}.") for other in names))
    records = (implementation_named(run, name) for name in leaves)
    return sorted(records, key=lambda each: (each.time_us or float("inf"), each.name))


def incumbents_asked(run: Run) -> list[str]:
    """Returns the choice that was made, such as "all", and the names of the user's own."""
    prefix = "incumbent.extra."
    own = [key.removeprefix(prefix) for key in run.params if key.startswith(prefix)]
    every = dict.fromkeys([*run.params.get("incumbent", "all").split(","), *own])
    return [name for name in every if name != "none"]
