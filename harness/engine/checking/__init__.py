"""A task's inputs, its reference's answer, and the bounds on other answers."""
