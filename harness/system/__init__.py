"""Files, locks, pipes and secrets. Needs only the standard library and filelock."""
