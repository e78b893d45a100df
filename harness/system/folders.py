"""The two folders that the harness writes to."""

import os
from pathlib import Path


def home_folder() -> Path:
    return Path(os.environ.get("HARNESS_HOME") or ".harness").expanduser().absolute()


def cache_folder() -> Path:
    # Not through platformdirs: the drop-in scripts run where nothing but torch is installed.
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "headroom-harness")
    named = os.environ.get("HARNESS_CACHE") or usual
    return Path(named).expanduser().absolute()
