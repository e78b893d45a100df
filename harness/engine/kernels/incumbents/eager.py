"""The reference as it is written."""

from harness.engine.kernels.implementation import Implementation, Problem


def implementations(problem: Problem) -> list[Implementation]:
    return [Implementation("eager", problem.task.reference)]
