"""The reference under torch.compile's default mode, which sometimes beats the tuned one."""

from harness.engine.kernels.compiling import compiled
from harness.engine.kernels.implementation import Implementation, Problem


def implementations(problem: Problem) -> list[Implementation]:
    return [compiled("compile", problem.task.reference)]
