"""What a package that `apply` wrote runs on. Such packages import `Package`, so its form stays."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from harness.core.codec import decode
from harness.core.regions import LEFT_TO_INDUCTOR
from harness.core.spec import Spec
from harness.engine.swapping.backend import Backend
from harness.engine.swapping.kernels import Kernel, Own, kernel_named
from harness.engine.swapping.optimized import Optimized, put_into
from harness.engine.swapping.ranked import Ranked
from harness.engine.swapping.tally import Tally
from harness.engine.trials.loading import task_kept_apart
from harness.system.errors import BadInput, explain
from harness.system.files import read_text
from harness.system.folders import cache_folder

Kernels = Mapping[str, str | Callable[..., Any]]


class Package:
    """A folder with a file for each region in `regions/`, and the ranked task in `model.json`."""

    def __init__(self, folder: Path, device: str) -> None:
        self._folder, self._device = folder, device
        self._regions: dict[str, Ranked] = {}
        self._built: dict[tuple[str, object], Kernel] = {}

    def optimize(self, model: Any, kernels: Kernels, graph: bool, compiled: bool) -> Any:
        """Puts the kernels into the model, in place, and returns it."""
        if not isinstance(model, torch.nn.Module):
            raise BadInput(f"optimize takes a torch.nn.Module, not a {type(model).__name__}.")
        put_into(model, self.backend(kernels, graph) if compiled else None)
        return model

    def accelerate(self, model: Any, kernels: Kernels, graph: bool, compiled: bool) -> Optimized:
        """Returns the ranked call as a function of its inputs, and leaves the model as it is."""
        spec = decode(Spec, json.loads(read_text(self._folder / "model.json")))
        reference, given = model, []
        if spec.sources.entry:
            reference = task_kept_apart(spec, cache_folder(), torch.device(self._device)).reference
            given = [] if model is None else [model]
        elif model is None:
            raise BadInput("accelerate needs the model or function that was ranked.")

        def ranked(*inputs: Any, **kwargs: Any) -> Any:
            with torch.no_grad():
                return reference(*given, *inputs, **kwargs)

        return Optimized(ranked, self.backend(kernels, graph) if compiled else None)

    def backend(self, kernels: Kernels, graph: bool) -> Backend:
        """Builds the kernels. One that cannot be built gives way, with a warning."""
        built, tallies = [], []
        for region, kernel in kernels.items():
            if kernel in LEFT_TO_INDUCTOR:
                continue
            name = kernel if isinstance(kernel, str) else getattr(kernel, "__name__", "own")
            tallies.append(Tally(region, name))
            try:
                built.append(self._kernel(region, name, kernel))
            except Exception as error:
                tallies[-1].give_way(f"it could not be built ({explain(error, 300)})")
        return Backend(list(map(self._region, kernels)), built, tallies, graph)

    def _region(self, name: str) -> Ranked:
        if name not in self._regions:
            self._regions[name] = Ranked(name, read_text(self._folder / "regions" / f"{name}.py"))
        return self._regions[name]

    def _kernel(self, region: str, name: str, kernel: str | Callable[..., Any]) -> Kernel:
        if (region, kernel) not in self._built:
            ranked = self._region(region)
            with torch.random.fork_rng(
                range(torch.cuda.device_count()) if self._device == "cuda" else []
            ):
                if isinstance(kernel, str):
                    built = kernel_named(ranked, name, self._folder, self._device)
                else:
                    built = Own(ranked, name, kernel, self._device)
                _ = built.has_gradient  # found out now, since nothing can run while Dynamo traces
            self._built[region, kernel] = built
        return self._built[region, kernel]
