"""Finds matrix work that algebra would remove, by following each product through linear steps."""

from harness.engine.graph.steps import Graph, Step, View, steps_behind

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")
_SUMS = ("sum", "mean", "avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
_COPIES = ("_to_copy", "clone", "neg", "copy")
# It must be this share of the task's matrix work, and shrink by this factor.
_LEAST_SHARE, _LEAST_GAIN = 0.25, 2


def reducible_work(graph: Graph) -> str | None:
    total, needed = sum(step.matrix_flops for step in graph.steps), set(steps_behind(graph.outputs))
    products = [step for step in graph.steps if step.name in _PRODUCTS]
    if not total or graph.obstacle:
        return None
    needed |= set(steps_behind(graph.host_reads))
    needed |= set(steps_behind(v for s in graph.steps for v in s.writes if v.buffer.is_input))
    shortcuts = {
        step: "no output depends on it" if step not in needed else _shortcut(graph, step)
        for step in products
    }
    reducible = [step for step, why in shortcuts.items() if why]
    if sum(step.matrix_flops for step in reducible) < _LEAST_SHARE * total:
        return None
    largest = max(reducible, key=lambda step: step.matrix_flops)
    kind = "convolution" if largest.name == "convolution" else "matrix product"
    return f"most of a {kind} can be left out, since {shortcuts[largest]}"


def _shortcut(graph: Graph, product: Step) -> str | None:
    whole = view = product.writes[0]
    is_summed = False
    while True:
        readers = graph.readers_of(view)
        uses = [each for step in readers for each in step.reads if each.buffer is view.buffer]
        uses += [each for each in graph.outputs if each.buffer is view.buffer]
        used = sum({each.region: each.value.distinct * each.share for each in uses}.values())
        if is_summed and _gains(product, whole.elements / view.elements):
            return "its result is only summed or averaged"
        if used and _gains(product, view.elements / used):
            return "only a part of its result is used"
        step = graph.sole_reader(view)
        if step and _is_cheaper_regrouped(product, step, view):
            return "it only feeds another product, and the other grouping is cheaper"
        if not (step and _is_linear_in(step, view)):
            return None
        view, is_summed = step.writes[0], is_summed or step.name in _SUMS


def _gains(product: Step, factor: float) -> bool:
    """Says whether shrinking the product's result by this factor saves enough of its work.

    A sum over a batch of products still needs each of them.
    """
    is_over_batch = product.name in ("bmm", "baddbmm") and factor == product.writes[0].shape[0]
    return factor >= _LEAST_GAIN and not is_over_batch


def _is_linear_in(step: Step, view: View) -> bool:
    """Says whether the step is linear in the view, so that it could move into an operand.

    Its factors may vary along one axis at most.
    """
    own = [each for each in step.reads if each.buffer is view.buffer]
    if step.name in (*_SUMS, *_COPIES, "add", "sub", "rsub"):
        return step.writes[0].elements <= view.elements
    is_factor = step.name == "mul" or (step.name == "div" and step.args[0] in own)
    others = [each for each in step.reads if each not in own]
    is_spread = all(_axes(each) <= 1 and each.value.distinct < view.elements for each in others)
    return is_factor and len(own) == 1 and is_spread and step.writes[0].elements <= view.elements


def _axes(view: View) -> int:
    """Returns the number of axes along which the view varies."""
    return sum(
        size > 1 and stride > 0 for size, stride in zip(view.shape, view.value.strides, strict=True)
    )


def _is_cheaper_regrouped(first: Step, second: Step, view: View) -> bool:
    """Says whether (A·B)·C is much cheaper as A·(B·C), or C·(A·B) as (C·A)·B."""
    if not {first.name, second.name} <= {"mm", "addmm", "bmm"}:
        return False
    (a, b), (left, right) = first.args[-2:], second.args[-2:]
    (m, k), n = a.shape[-2:], b.shape[-1]
    if left.buffer is view.buffer and left.shape[-2:] == (m, n):
        p = right.shape[-1]
    elif right.buffer is view.buffer and right.shape[-2:] == (m, n):
        p = left.shape[-2]
    else:
        return False
    return bool(m * n * (k + p) >= _LEAST_GAIN * k * p * (m + n))
