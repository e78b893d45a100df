"""Writes a loop over experts as grouped products."""

import math

from harness.engine.graph.codegen.program import Block, Program
from harness.engine.graph.codegen.text import listed
from harness.engine.graph.layouts import Layout
from harness.engine.graph.obstacles import Mismatch
from harness.engine.graph.patterns.experts.groups import Body, Kind, origin
from harness.engine.graph.patterns.experts.reading import Experts
from harness.engine.graph.products import factors_of
from harness.engine.graph.steps import Graph, Step, View


def write_experts(program: Program, loop: Experts, in_fp32: bool) -> None:
    firsts = [factors_of(steps[0]) if steps else None for steps in loop.own]
    rows = [each.m if each else 0 for each in firsts]
    # With a single row, many a view does nothing and is not recorded.
    turns = [turn for turn, count in enumerate(rows) if count > 1]
    if len(turns) < 2:
        raise Mismatch("hardly any of its experts has more than one row")
    block, last = program.block(loop.products[0]), loop.writes[-1]
    block.is_plain = False
    body = Body(block, [rows[turn] for turn in turns], rows, in_fp32)
    body.read([each.right for each in firsts if each and each.m > 1])
    results = [loop.results[turn] for turn in turns]
    adds = last.name.endswith("_add") or last.argument(3, "accumulate") is True
    if last.name == "index_put" and (added := _added(program.graph, results, last.result)):
        results, adds = added, True
    found = body.read(results)
    if found.kind is not Kind.ROWS:
        raise Mismatch("its loop does not share rows out among the experts")
    if last.name in ("cat", "copy"):
        width = results[0].elements // rows[turns[0]]
        name = block.let("joined", f"{found.text}.reshape(-1, {width})")
        offsets = Layout(0, (((sum(rows), width),), ((width, 1),)))
        block.gives(last.result, name, found.dtype, offsets)
        return
    target, indices = last.result, _indices(body, [loop.writes[turn] for turn in turns])
    slots = math.prod(target.shape[: len(indices)])
    flat = indices[0]
    for index, size in zip(indices[1:], target.shape[1:], strict=False):
        flat = f"{flat} * {size} + {index}"
    flat, rest = block.let("slots", f"({flat}).long()"), listed([-1, *target.shape[len(indices) :]])
    each_has = sum(rows) // slots if body.is_static and sum(rows) % slots == 0 else 0
    values, dtype = f"{found.cast(target.dtype)}.reshape({rest})", target.dtype
    start = loop.writes[0].args[0]
    if each_has == 1 or (each_has and adds):
        text = _gathered(block, values, flat, slots, each_has)
        if adds and not (start.source and start.source.fill == 0):
            text += f" + {block.tensor(start)}.reshape({rest})"
    else:
        operator = "index_add" if adds else "index_copy"
        text = f"{block.tensor(start)}.reshape({rest}).{operator}(0, {flat}, {values})"
    block.gives(target, block.let("combined", f"({text}).reshape({target.shape})"), dtype)


def _gathered(block: Block, values: str, flat: str, slots: int, each_has: int) -> str:
    """Each token fetches its own rows, which takes neither zeros nor atomic additions."""
    if each_has > 1:
        return f"{values}[{flat}.int().argsort()].unflatten(0, ({slots}, {each_has})).sum(1)"
    rows = f"torch.arange({slots}, device=device)"
    back = block.let("back", f"torch.zeros_like({flat}).scatter(0, {flat}, {rows})")
    return f"{values}[{back}]"


def _indices(body: Body, writes: list[Step]) -> list[str]:
    if writes[0].name == "index_put":
        found = body.indices([step.args[1] for step in writes])
    elif writes[0].args[1] == 0 and writes[0].name != "scatter_reduce":
        text = body.read([step.args[2] for step in writes]).text
        found = [f"{text}.flatten(1)[:, 0]" if writes[0].args[2].shape[1:] else text]
    else:
        found = [None]
    if None in found:
        raise Mismatch("its loop does not write whole rows")
    return [each for each in found if each]


def _added(graph: Graph, results: list[View], target: View) -> list[View] | None:
    """For `out[rows] += y`: each y."""
    found = []
    for result in results:
        step = origin(graph, result)
        if not step or step.name != "add" or step.kwargs:
            return None
        others = [each for each in step.operands if not _is_picked_from(each, target)]
        if len(others) != 1 or len(step.operands) != 2:
            return None
        found += others
    return found


def _is_picked_from(view: View, target: View) -> bool:
    step = view.source
    return bool(step and step.name == "index" and step.args[0].buffer is target.buffer)
