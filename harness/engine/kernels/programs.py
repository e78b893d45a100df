"""Makes an implementation of a Program that the harness has written."""

from harness.engine.graph.codegen.program import Program
from harness.engine.graph.obstacles import REFUSALS, Mismatch
from harness.engine.graph.versions import Version
from harness.engine.kernels.compiling import compiled
from harness.engine.kernels.cudnn_search import searching
from harness.engine.kernels.implementation import Implementation
from harness.system.errors import explain


def implementation_of(name: str, program: Program, version: Version) -> Implementation:
    """Runs the program's set-up, and compiles its call unless nothing in it could be fused."""
    try:
        run = program.function()
    except REFUSALS as error:
        raise Mismatch(f"its set-up failed ({explain(error, 200)})") from error
    if not program.is_plain:
        run = compiled(name, run).call
    call = version.called_with_inputs(run)
    if searches := program.device.type == "cuda" and program.convolves:
        call = searching(call)
    return Implementation(
        name, call, compiled=not program.is_plain, source=program.source, searches=searches
    )
