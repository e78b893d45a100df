"""Plots as SVG. A template takes a millisecond, where a plotting library takes a second."""
