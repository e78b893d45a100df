"""The functions of the package that `apply` writes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
from harness.engine.standalone.given import DEVICE, GRAPH, KERNELS, bind

_FOLDER = Path(__file__).parent


def kernel(region: str, name: str) -> Callable[..., Any]:
    """Builds and checks a region's kernel. `name` is an incumbent's, or a file in this package."""
    task = _FOLDER / "regions" / f"{region}.py"
    if name.startswith("kernels/"):
        return harness.load_kernel(task, file=_FOLDER / name, device=DEVICE)
    return harness.load_kernel(task, name, device=DEVICE)


def accelerate(model: Any = None, graph: bool = GRAPH) -> Callable[..., Any]:
    """Builds and checks each kernel, which takes a few seconds once its compile is cached."""
    return bind(model, {region: kernel(region, name) for region, name in KERNELS.items()}, graph)
