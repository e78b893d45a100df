"""The one writer of Python from a graph's steps."""
