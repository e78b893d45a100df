"""Compares runs. Pure: it reads no store and prints nothing."""
