"""A run as users see it: params, metrics and tags under their logged names."""

import html
from dataclasses import dataclass, field
from typing import Any

from harness.core.figures import digits, headroom_of, times

SEARCH = "sweep.search"  # the tag that holds a sweeper's aim, such as "maximize headroom"
JUDGE, ROUND = "sweep.judge", "sweep.round"  # the tags of a judge's parent, and of its rounds
DESCRIPTION = "mlflow.note.content"  # the tag that MLflow shows at the top of a page, as Markdown


@dataclass(frozen=True)
class Run:
    """One logged run. A figure that does not exist is absent from `metrics`, and None here."""

    run_id: str = ""  # empty for figures that were not logged, such as a roofline's
    name: str = ""
    experiment: str = ""
    started_ms: int = 0
    ended_ms: int | None = None  # None while a sweep is under way
    params: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)

    @property
    def journal_id(self) -> str:
        return self.tags.get("journal_id", self.run_id)

    @property
    def ids(self) -> tuple[str, ...]:
        """Every id that names this run: in this store, in the journal and in earlier stores."""
        former = filter(None, self.tags.get("former_ids", "").split(","))
        return tuple(dict.fromkeys([self.run_id, self.journal_id, *former]))

    @property
    def status(self) -> str | None:
        return self.tags.get("status")

    @property
    def is_sweep(self) -> bool:
        """Whether this is a sweep's parent, which has no measurement of its own."""
        return self.tags.get("kind") in ("sweep", "rank")

    @property
    def is_ranking(self) -> bool:
        """Whether it is the parent of a model's regions."""
        return self.tags.get("kind") == "rank"

    @property
    def is_summary(self) -> bool:
        """Whether it sums up other runs: as a sweep's parent, or as a leaderboard's entrant."""
        return self.tags.get("kind") in ("sweep", "rank", "entrant")

    @property
    def tier(self) -> str | None:
        return self.tags.get("tier")

    @property
    def bound(self) -> str | None:
        return self.tags.get("bound")

    @property
    def headroom(self) -> float | None:
        return self.metrics.get("headroom")

    @property
    def time_us(self) -> float | None:
        return self.metrics.get("time_us")

    @property
    def floor_us(self) -> float | None:
        return self.metrics.get("floor_us")

    @property
    def speedup(self) -> float | None:
        """The candidate's speed-up over the best incumbent."""
        return self.metrics.get("candidate.speedup")

    @property
    def passed(self) -> bool:
        """Whether all went well.

        It is False if the run failed, its candidate has no time, or its gate said no.
        """
        right = self.tags.get("candidate.status", "ok") == "ok"
        return self.status != "failed" and right and self.tags.get("gate") != "fail"

    @property
    def timed(self) -> bool:
        """Whether any implementation has a time."""
        return bool(self.time_us or self.metrics.get("candidate.time_us"))

    @property
    def caveats(self) -> tuple[str, ...]:
        return tuple(filter(None, self.tags.get("caveats", "").split(",")))

    def _repr_html_(self) -> str:
        """Returns the table that a notebook shows."""
        facts = {
            "time µs": digits(self.time_us),
            "floor µs": digits(self.floor_us),
            "headroom": headroom_of(self),
            **{key: self.tags.get(key, "") for key in ("tier", "best", "why", "error", "warnings")},
            "speed-up": times(self.speedup),
            "caveats": ", ".join(self.caveats),
            "device": self.params.get("device", ""),
            "run": self.run_id,
        }
        cell = '<td style="text-align: left">{}</td>'.format
        rows = [f"<tr><th>{k}</th>{cell(html.escape(v))}</tr>" for k, v in facts.items() if v]
        return f"<b>{html.escape(self.name)}</b><table>{''.join(rows)}</table>"

    def to_dict(self) -> dict[str, Any]:
        """Returns what `--json` prints."""
        logged = {key: getattr(self, key) for key in ("params", "metrics", "tags")}
        return {"run_id": self.run_id or None, **logged}
