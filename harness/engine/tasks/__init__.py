"""Tasks: the built-in catalogue, and loading one from its source."""
