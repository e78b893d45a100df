"""The reference, compiled and tuned. CUDA graphs stay off: they copy every input on every call."""

from harness.engine.kernels.compiling import compiled
from harness.engine.kernels.implementation import Implementation, Problem


def implementations(problem: Problem) -> list[Implementation]:
    mode = "max-autotune-no-cudagraphs"
    return [compiled("max_autotune", problem.task.reference, mode, problem.inductor)]
