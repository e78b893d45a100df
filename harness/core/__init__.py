"""The records of a run, and the arithmetic on them. It reads no user's file and prints nothing."""
