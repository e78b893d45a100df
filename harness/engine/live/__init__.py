"""Works on a function or a model in the caller's process, on the caller's tensors."""
