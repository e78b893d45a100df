"""A torch.compile backend that finds a ranking's regions in a model, and puts kernels there."""
