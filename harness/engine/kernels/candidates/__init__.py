"""Users' kernels. Each module is one kind of file, and defines:

- `SUFFIXES`, how the names of such files end;
- `gather(path)`, which reads its Sources and runs nothing;
- `load(sources, name, cache, given)`, which gives what the file calls `name`, or else its default.
  Python code may use the names in `given` without defining them;
- optionally `writes_outputs(sources)`, where the file says whether its kernel has output arguments.
"""

import importlib
import pkgutil
from pathlib import Path
from types import ModuleType

from harness.core.request import Request, split_function, split_module
from harness.core.spec import Sources
from harness.engine.kernels.candidates._forms import sources_of_module
from harness.engine.kernels.challengers import challenger_sources
from harness.system.errors import BadInput


def format_of(file: str) -> ModuleType:
    names = [each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_")]
    formats = [importlib.import_module(f"{__name__}.{name}") for name in names]
    for each in formats:
        if file.lower().endswith(each.SUFFIXES):
            return each
    suffixes = ", ".join(suffix for each in formats for suffix in each.SUFFIXES)
    raise BadInput(f"{file} is not a candidate's file. Its name must end in one of {suffixes}.")


def candidate_sources(request: Request) -> Sources | None:
    candidate = request.candidate
    if candidate.path is None:
        return challenger_sources(request) if candidate.name else None
    # An installed package's code is not stored.
    return kernel_sources("candidate.path", candidate.path) or Sources("", {})


def kernel_sources(key: str, reference: str) -> Sources | None:
    """Reads the code that `reference` names, and runs none. An installed package gives None."""
    if parts := split_module(reference):
        return sources_of_module(key, parts[0])
    path = Path(split_function(reference)[0])
    if path.is_dir():
        raise BadInput(f"{path} is a folder. To sweep its files: -m '{key}={path}/*.py'")
    sources: Sources = format_of(str(path)).gather(path)
    return sources
