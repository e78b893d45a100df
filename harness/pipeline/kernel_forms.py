"""Turns a kernel that is given from Python, as a callable or as source text, into a path."""

import hashlib
import importlib.metadata
import inspect
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.system.files import write_atomically
from harness.system.folders import cache_folder


def reference_to(kernel: Any) -> Any:
    """Returns FILE[:NAME] or package.module:function. Any other value is returned as it is."""
    if callable(kernel):
        from harness.engine.live.writing import text_of

        name = re.sub(r"\W", "", getattr(kernel, "__name__", "")) or "kernel"
        return _where_defined(kernel) or _file_with(text_of(kernel), f"{name}.py")
    if isinstance(kernel, str) and re.search(r"\n|^def |^\w+ += ", kernel):
        return file_with_source(kernel)
    return os.fspath(kernel) if isinstance(kernel, os.PathLike) else kernel


def file_with_source(text: str) -> str:
    """Returns the path of a file that holds this Python, C++ or CUDA."""
    is_c = re.match(r"(\s*(//.*|/\*(?s:.*?)\*/))*\s*#\s*include\b", text)
    suffix = ".py" if not is_c else ".cu" if re.search("__global__|<<<", text) else ".cpp"
    return _file_with(text, f"kernel{suffix}")


def _file_with(text: str, name: str) -> str:
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
    path = cache_folder() / "sources" / digest / name
    write_atomically(path, text)
    return str(path)


def _where_defined(kernel: Any) -> str | None:
    """Returns where another process can import it from, if a module has it at its top level."""
    owner = kernel.__self__ if inspect.ismethod(kernel) else kernel
    module = sys.modules.get(getattr(owner, "__module__", None) or "")
    if module is None or module.__name__ == "__main__" or not (name := _name_in(module, owner)):
        return None
    name += f".{kernel.__name__}" if owner is not kernel else ""
    file = Path(getattr(module, "__file__", None) or "")
    is_here = file.with_suffix("") == Path.cwd().joinpath(*module.__name__.split("."))
    is_installed = "-packages" in str(file) or not file.name
    if is_installed or (module.__package__ and (is_here or _is_found(module))):
        return f"{module.__name__}:{name}"
    return f"{file}:{name}" if file.is_file() else None


def _is_found(module: ModuleType) -> bool:
    """Says whether a worker finds its package, as it does one that is installed in place."""
    return module.__name__.partition(".")[0] in importlib.metadata.packages_distributions()


def _name_in(module: ModuleType, value: Any) -> str | None:
    return next((name for name, each in vars(module).items() if each is value), None)
