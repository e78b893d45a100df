"""Reports what this interpreter really has: its device, and the versions that it imports."""

import contextlib
import importlib.metadata
import platform
import re
import sys
import sysconfig
from pathlib import Path

import torch

from harness.core.device import BUILT_MARK, Platform
from harness.core.events import Probed
from harness.engine.timing.devices import Device


def probe(device: Device) -> Probed:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    with contextlib.suppress(ImportError):
        import triton

        versions["triton"] = triton.__version__
    mark, seen = Path(sys.prefix, BUILT_MARK), {}
    built_on = mark.read_text() if mark.exists() else None
    for each in (
        importlib.metadata.distributions(path=[sysconfig.get_path("purelib")]) if built_on else ()
    ):
        # By name again, since one that comes earlier on the path would be imported in its place.
        seen[re.sub(r"[-_.]+", "-", each.name).lower()] = importlib.metadata.distribution(each.name)
    packages = {name: each.version for name, each in sorted(seen.items())}
    probed = Platform(device.info(), versions | device.versions(), built_on, packages)
    requires = {name: tuple(each.requires or ()) for name, each in seen.items()}
    return Probed(probed, torch.cuda.device_count(), requires)
