"""Compares runs: which with which, by how much they differ, and what else changed."""
