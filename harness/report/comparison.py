"""A comparison in the terminal, as Markdown for a bug report, and as CSV."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from harness.analysis.compare.changes import Comparison, Pair, Row
from harness.core.figures import counted, digits, short_id
from harness.report.console import Cell, print_facts, print_table, say, styled
from harness.report.formats import csv_text, markdown_table
from harness.report.listing import varying_params
from harness.system.text import markdown_text, shortened

COLUMNS = (
    *("task", "implementation", "old_us", "new_us", "ratio", "ratio_low", "ratio_high", "change"),
    *("old_tier", "new_tier", "old_run_id", "new_run_id", "differences"),
)
_HEADERS = ("task", "implementation", "old µs", "new µs", "new/old", "95% interval", "change")
_FIGURES = _HEADERS[2:6]
_STYLES = {"slower": "bold red", "broken": "bold red", "faster": "green", "unclear": "yellow"}
_MOST_LISTED = 5
_KERNEL_CHARACTERS = 100


def print_comparison(comparison: Comparison) -> None:
    say(_title(comparison), "bold")
    say()
    rows: list[list[Cell]] = [
        [*cells[:-1], styled(cells[-1], _STYLES.get(cells[-1], ""))] for cells in _rows(comparison)
    ]
    if rows:
        print_table(_HEADERS, rows, _FIGURES)
        say()
    print_facts(_facts(comparison))


def comparison_markdown(comparison: Comparison) -> str:
    table = markdown_table(_HEADERS, _rows(comparison), _FIGURES)
    facts = [f"- **{name}:** {markdown_text(text)}" for name, text in _facts(comparison)]
    return "\n\n".join([f"### {markdown_text(_title(comparison))}", table, "\n".join(facts)])


def comparison_parts(
    comparison: Comparison,
) -> tuple[str, Sequence[str], list[list[str]], list[tuple[str, str]]]:
    """Returns a comparison's title, headers, rows and facts."""
    return _title(comparison), _HEADERS, _rows(comparison), _facts(comparison)


def comparison_csv(comparisons: Sequence[Comparison]) -> str:
    return csv_text(COLUMNS, comparison_rows(comparisons))


def comparison_rows(comparisons: Sequence[Comparison]) -> list[list[object]]:
    def cells(pair: Pair, row: Row) -> list[object]:
        ratio = [row.ratio.value, row.ratio.low, row.ratio.high] if row.ratio else [None] * 3
        differences = "; ".join(
            difference_text(key, *both) for key, both in pair.differences.items()
        )
        figures = [row.old_us, row.new_us, *ratio, row.change, pair.old.tier, pair.new.tier]
        return [pair.new.name, row.name, *figures, pair.old.run_id, pair.new.run_id, differences]

    pairs = [pair for comparison in comparisons for pair in comparison.pairs]
    return [cells(pair, row) for pair in pairs for row in pair.rows]


def _title(comparison: Comparison) -> str:
    return f"{comparison.pairing.old_name} (old) against {comparison.pairing.new_name} (new)"


def _names(comparison: Comparison) -> list[str]:
    runs = [pair.new for pair in comparison.pairs]
    alike = len({run.name for run in runs}) < len(runs)
    keys = varying_params([run for run in runs if run.floor_us]) if alike else []
    return [
        " ".join([run.name, *(f"{key}={run.params[key]}" for key in keys if key in run.params)])
        for run in runs
    ]


def _rows(comparison: Comparison) -> list[list[str]]:
    return [
        [
            "" if index else name,
            row.name,
            digits(row.old_us),
            digits(row.new_us),
            f"{row.ratio.value:.3f}" if row.ratio else "",
            f"{row.ratio.low:.3f} to {row.ratio.high:.3f}" if row.ratio else "",
            row.change,
        ]
        for name, pair in zip(_names(comparison), comparison.pairs, strict=True)
        for index, row in enumerate(pair.rows)
    ]


def _facts(comparison: Comparison) -> list[tuple[str, str]]:
    pairs, pairing = comparison.pairs, comparison.pairing
    named = list(zip(_names(comparison), pairs, strict=True))
    changes = Counter(row.change for row in comparison.rows)
    result = ", ".join(f"{count} {change}" for change, count in changes.most_common())
    limit = f"A change is {100 * comparison.threshold:g}% or more."
    facts = [("Result", f"{result}. {limit}" if result else "No implementation has two times.")]
    if changes["unclear"]:
        facts.append(("Unclear", "The noise could hide a change. repeats=5 narrows the interval."))
    if means := comparison.geometric_means:
        facts.append(("Geometric mean", ", ".join(f"{k} {v:.3f}" for k, v in means.items())))
    tiered = [(name, pair) for name, pair in named if pair.old.tier and pair.new.tier]
    moved = [("Tier", _move(name, p)) for name, p in tiered if p.old.tier != p.new.tier]
    if tiered:
        facts += moved or [("Tier", "unchanged")]
    facts += [("Differs", text) for text in _differences(pairs) or ["nothing that was logged"]]
    for name, pair in named:
        facts += [
            ("Kernels", f"{name}, {kernels_text(row)}")
            for row in pair.rows
            if row.gone or row.added
        ]
    facts += [("Warning", text) for text in dict.fromkeys(w for p in pairs for w in p.warnings)]
    for side, runs in (("old", pairing.old_only), ("new", pairing.new_only)):
        if runs:
            ids = _listed([f"{short_id(run)} ({run.name})" for run in runs])
            facts.append(("Unpaired", f"{counted(len(runs), f'{side} run')}: {ids}"))
    return [*facts, *_shared(pairs)]


def _move(name: str, pair: Pair) -> str:
    cause = ", with another set of incumbents" if pair.other_winner else ""
    return f"{name}: {pair.old.tier} → {pair.new.tier}{cause}"


def _differences(pairs: list[Pair]) -> list[str]:
    changes: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for pair in pairs:
        for key, both in pair.differences.items():
            changes[key][both] += 1
    return [
        (difference_text(key, *next(iter(values))) if len(values) == 1 else key)
        + (f" (in {values.total()} of {len(pairs)} pairs)" if values.total() < len(pairs) else "")
        for key, values in changes.items()
    ]


def difference_text(key: str, old: str, new: str) -> str:
    if key.endswith((".sha256", ".commit")):
        old, new = (re.sub(r"(?<=^\w{12})\w+", "", each) for each in (old, new))
    return f"{key}: {old} → {new}"


def kernels_text(row: Row) -> str:
    def short(names: tuple[str, ...]) -> str:
        return _listed([shortened(name, _KERNEL_CHARACTERS) for name in names])

    return f"{row.name}: {short(row.gone) or 'nothing'} → {short(row.added) or 'nothing'}"


def _shared(pairs: list[Pair]) -> list[tuple[str, str]]:
    """Returns what a reader of a bug report needs to know, and both sides have in common."""
    runs = [run for pair in pairs for run in (pair.old, pair.new) if run.timed]
    keys = ("device", "driver", "cuda", "torch", "triton", "timer")
    values = {key: {run.params.get(key) for run in runs} for key in keys}
    same = {key: each.pop() for key, each in values.items() if len(each) == 1}
    text = ", ".join(
        f"{key} {value}".removeprefix("device ") for key, value in same.items() if value
    )
    return [("Both", text)] if text else []


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
