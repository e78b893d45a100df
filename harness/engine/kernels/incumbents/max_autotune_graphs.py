"""The classic recipe's compiled incumbent. Its time includes the CUDA graph's input copies."""

from harness.engine.kernels.compiling import compiled
from harness.engine.kernels.implementation import Implementation, Problem


def implementations(problem: Problem) -> list[Implementation]:
    return [
        compiled("max_autotune_graphs", problem.task.reference, "max-autotune", problem.inductor)
    ]
