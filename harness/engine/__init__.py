"""All that imports torch. It runs in any interpreter that has torch, and needs nothing else."""
