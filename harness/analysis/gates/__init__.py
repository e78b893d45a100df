"""Reference times for gates: reading tables of them, and choosing the one that applies."""
