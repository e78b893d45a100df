"""A trial checks and times a task's incumbents, or its candidate, in one process."""
