"""Where a sweep's points execute."""
