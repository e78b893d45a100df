"""Across runs: comparisons, scores and gates. It opens no store and prints nothing."""
