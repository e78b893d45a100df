"""The ways in which a task lets a kernel pass without doing its work."""

FLAW_MEANINGS = {
    "constant": "The task's output does not depend on its inputs.",
    "identity": "The task's output is one of its inputs.",
    "not_finite": "The task's output has NaNs or infinities.",
    "unused_input": "One of the task's inputs makes no difference.",
    "one_sided": "The task's inputs have one sign, which hides a branch.",
    "reducible": "Algebra removes much of the task's matrix work.",
    "initial_weights": "The task's weights hold their initial ones and zeros, so a kernel can "
    "leave them out.",
}
