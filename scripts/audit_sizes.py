#!/usr/bin/env python3
"""A drop-in script that needs only torch. See docs/reference.md."""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from harness.cli.main import main
from harness.cli.originals import audit_sizes

sys.exit(main(command=audit_sizes))
