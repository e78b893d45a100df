"""Source for a formula over attention's batch, heads, queries and keys."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from harness.engine.graph.codegen.program import Block
from harness.engine.graph.codegen.text import Code, called, listed, literal
from harness.engine.graph.layouts import Digit, Layout, regrouped
from harness.engine.graph.patterns.attention.formulas import Call, Lookup, Position, Variable
from harness.engine.graph.steps import View
from harness.engine.graph.tracing import Source

INDICES = ("b", "h", "i", "j")
_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}


def apart(block: Block, text: str) -> str:
    """Returns source for the same value, with a break in the compiled graph after it."""
    return f"{block.setup().let('apart', 'torch.compiler.disable(lambda value: value)')}({text})"


class Formulas:
    """As tensors that broadcast or, with `by_element`, as one element of flex_attention's."""

    def __init__(
        self,
        block: Block,
        axes: Sequence[Sequence[Digit]],
        by_element: bool = False,
        **variables: str,
    ) -> None:
        self._block, self._axes, self._by_element = block, axes, by_element
        self._variables = variables
        self.varying: set[str] = set()  # the indices that have been used
        self._named: dict[object, str] = {}

    def text(self, formula: Any) -> str:
        if isinstance(formula, Variable):
            return self._variables[formula.value]
        if isinstance(formula, Position):
            return self._position(regrouped(formula.layout, self._axes, 2))
        if isinstance(formula, Source):
            return self._element(formula)
        if isinstance(formula, Lookup):
            table = self._table(self._block.tensor(formula.view), formula.view)
            return f"{table}[{listed([self.text(each) for each in formula.args])}]"
        return self._call(formula) if isinstance(formula, Call) else literal(formula)

    def _call(self, formula: Call) -> str:
        args = [Code(self.text(each)) for each in formula.args]
        if formula.func is Tensor.to:
            return f"{args[0]}.to({args[1]})"
        name = formula.func.__name__
        if name in _INFIX and len(args) == 2 and not formula.kwargs:
            return f"({args[0]} {_INFIX[name]} {args[1]})"
        if name == "where":
            return called("torch.where", args, {})
        if isinstance(formula.args[0], int | float):
            args[0] = Code(f"torch.full((), {args[0]}, device=device)")
        return called(f"aten.{name}", args, formula.kwargs)

    def _position(self, layout: Layout) -> str:
        terms = [str(layout.offset)] if layout.offset else []
        for axis, runs in enumerate(layout.axes):
            weight = whole = layout.sizes[axis]
            for size, stride in runs:
                outer, weight = weight, weight // size
                if stride:
                    term = self._index(axis, whole) + (f" // {weight}" if weight > 1 else "")
                    term += f" % {size}" if outer < whole else ""
                    terms.append(term if stride == 1 else f"{term} * {stride}")
        if not any(map(layout.varies, range(len(INDICES)))):
            return f"torch.full((), {layout.offset}, device=device)"
        return terms[0] if len(terms) == 1 and terms[0].isidentifier() else f"({' + '.join(terms)})"

    def _index(self, axis: int, size: int) -> str:
        self.varying.add(INDICES[axis])
        if self._by_element:
            return INDICES[axis]
        if axis not in self._named:
            shape = listed([-1 if each == axis else 1 for each in range(len(INDICES))])
            text = f"torch.arange({size}, device=device).view({shape})"
            self._named[axis] = self._block.let(f"{INDICES[axis]}_at", text)
        return self._named[axis]

    def _element(self, source: Source) -> str:
        layout = regrouped(source.layout, self._axes, 2)
        used = [axis for axis in range(len(INDICES)) if layout.varies(axis)]
        self.varying |= {INDICES[axis] for axis in used}
        located = self._block.located(source).along(layout)
        if not self._by_element:
            return located.unbroadcast().tensor()
        text, at = located.only(*used).tensor(), [INDICES[axis] for axis in used]
        if any(size > 1 and not stride for axis in used for size, stride in layout.axes[axis]):
            # With a dimension for each axis, it would be repeated in memory.
            text, at = f"{located.text}.flatten()", [self._position(layout)]
        return self._table(text, source.view) + (f"[{listed(at)}]" if at else "")

    def _table(self, text: str, view: View) -> str:
        if text not in self._named:
            # Inductor cannot lower a score_mod that reads a result which it has yet to lay out.
            is_pending = self._by_element and view.source and not self._block.is_setup
            is_pending = is_pending and view.dtype.is_floating_point
            self._named[text] = self._block.let(
                "table", apart(self._block, text) if is_pending else text
            )
        return self._named[text]
