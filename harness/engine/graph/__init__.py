"""Records what a reference does, and counts its work."""
