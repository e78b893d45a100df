"""Finds the operation that a whole task is by its answer, where its graph shows no pattern."""
