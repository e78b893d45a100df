"""Writes a graph as a table that people can read."""

from harness.engine.graph.costs import Costs
from harness.engine.graph.patterns import Pattern
from harness.engine.graph.steps import Graph, Step, View, views_in
from harness.engine.tensors import dtype_name

# A loop over tokens can have a million steps.
_MOST_ROWS, _MOST_OPERANDS = 20_000, 6
_HEADINGS = ("line", "operator", "FLOPs", "bytes", "pattern", "tensors")


def listing_of(graph: Graph, patterns: list[Pattern], costs: Costs) -> str:
    """Returns a row for each operator that is more than a view, in the order that they ran."""
    names = {value.buffer: f"x{at}" for at, value in reversed(list(enumerate(graph.inputs)))}
    kinds = {step: each.kind for each in patterns for step in each.steps}
    live = set(graph.live_steps())

    def tensor(view: View) -> str:
        name = names.setdefault(view.buffer, f"{'c' if view.buffer.is_input else 't'}{len(names)}")
        dtype = dtype_name(view.dtype) or str(view.dtype).removeprefix("torch.")
        return f"{name}:{dtype}[{','.join(map(str, view.shape))}]"

    def row(step: Step) -> tuple[str, ...]:
        reads = [tensor(each) for each in step.reads[:_MOST_OPERANDS]]
        reads += ["..."] * (len(step.reads) > _MOST_OPERANDS)
        return (
            step.line or "?",
            f"{step.name} (backward)" if step.is_backward else step.name,
            f"{costs[step].matrix_flops + costs[step].vector_flops:,.0f}",
            f"{step.moved_bytes:,.0f}",
            kinds.get(step, "-" if step in live else "(unused)"),
            f"{' '.join(reads)} -> {' '.join(map(tensor, step.writes))}".lstrip(),
        )

    rows = [_HEADINGS, *map(row, graph.steps[:_MOST_ROWS])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"{line:<{widths[0]}}  {name:<{widths[1]}}  {flops:>{widths[2]}}  {moved:>{widths[3]}}  "
        f"{kind:<{widths[4]}}  {tensors}"
        for line, name, flops, moved, kind, tensors in rows
    ]
    if len(graph.steps) > _MOST_ROWS:
        lines.append(f"... and {len(graph.steps) - _MOST_ROWS:,} more operators")
    lines.append(f"returns {' '.join(map(tensor, views_in(graph.answer))) or 'no tensor'}")
    lines += [f"It cannot be rewritten, since {each}." for each in graph.obstacles]
    return "\n".join(lines) + "\n"
