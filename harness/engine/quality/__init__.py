"""Finds the flaws by which a task can be gamed."""
