"""Reads a trace of torch.profiler's, and makes a region of each operator at each shape."""
