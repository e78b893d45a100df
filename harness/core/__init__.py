"""Plain data and pure arithmetic. Needs only the standard library."""
