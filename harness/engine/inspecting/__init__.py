"""Looks at an implementation's kernels, apart from its timing."""
