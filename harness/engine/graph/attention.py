"""Recognises attention that is written out, and leaves out the scores that its mask hides."""

from harness.engine.graph.steps import Step, View

_PRODUCTS = ("mm", "bmm", "baddbmm")
_SOFTMAXES = ("_softmax", "_safe_softmax")
UNKNOWN_MASK = "the attention mask is not known ahead, so every score is counted"


def apply_masks(steps: list[Step]) -> None:
    for second in (step for step in steps if step.name in _PRODUCTS):
        for weights in second.reads:
            after, softmax = _chain(weights)
            if softmax is None or softmax.name not in _SOFTMAXES:
                continue
            before, first = _chain(softmax.reads[0])
            if first is None or first.name not in _PRODUCTS:
                continue
            hidden = [step.hides() for step in before]
            if None in hidden:
                softmax.doubt = UNKNOWN_MASK
            # Where two masks overlap is not known, so the larger stands for both.
            visible = 1 - max(filter(None, hidden), default=0)
            first.matrix_flops *= visible
            second.matrix_flops *= visible
            softmax.vector_flops *= visible
            # A kernel folds the scale and the mask into the softmax.
            for step in before + after:
                step.vector_flops = 0


def _chain(view: View) -> tuple[list[Step], Step | None]:
    """The elementwise steps that led to a view, and the step before those."""
    chain, step = [], view.source
    while step and step.elementwise and step.reads:
        chain.append(step)
        # The scores are the operand that came from the inputs. A mask can be as large.
        step = max(step.reads, key=lambda each: (_is_scores(each), each.bytes)).source
    return chain, step


def _is_scores(view: View) -> bool:
    return view.buffer.precision is not None and not view.buffer.is_input
