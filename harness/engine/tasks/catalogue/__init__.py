"""The built-in tasks. Each is a task file that imports only torch, so a Spec can carry it whole."""
