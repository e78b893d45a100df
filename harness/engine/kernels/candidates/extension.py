"""A CUDA or C++ file, built by torch. One without a binding gets one for its function."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from harness.core.spec import Sources
from harness.engine.tasks.sources import folder_with
from harness.system.files import absolute, read_text, write_atomically

SUFFIXES = (".cu", ".cpp", ".cc")
Options = dict[str, list[str]]  # it may have cflags, cuda_cflags and ld_flags
_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)
_BINDING = """\
#include <torch/extension.h>
#include "{entry}"
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ m.def("{name}", &{name}); }}
"""


def gather(path: Path) -> Sources:
    by_name = {path.name: read_text(path)} | texts([path], path.parent)
    return Sources(path.name, by_name, str(path.parent))


def texts(files: Iterable[Path], root: Path) -> dict[str, str]:
    """Reads those of the files that lie under `root`, and the headers that they include there."""
    by_name: dict[str, str] = {}
    pending = list(files)
    while pending:
        file = absolute(pending.pop())
        if file.is_relative_to(root) and file.is_file():
            name = file.relative_to(root).as_posix()
            if name not in by_name:
                by_name[name] = read_text(file)
                pending += [file.parent / each for each in included(by_name[name])]
    return by_name


def included(text: str) -> list[str]:
    return _INCLUDE.findall(text)


def load(sources: Sources, name: str | None, cache: Path, given: dict[str, Any]) -> Any:
    return bound(sources, name or "run", cache, {})


def bound(
    sources: Sources, name: str, cache: Path, options: Options, beside: Iterable[str] = ()
) -> Any:
    """Builds the sources, with a binding if they have none, and returns the function `name`.

    `beside` are the sources that are compiled apart from the entry.
    """
    # Always a copy: the build tools cannot take every character that a user's path may hold.
    entry = f"kernel{Path(sources.entry).suffix.lower()}"
    renamed = {entry if key == sources.entry else key: text for key, text in sources.texts.items()}
    file = folder_with(Sources(entry, renamed), cache) / entry
    if "PYBIND11_MODULE" not in renamed[entry]:
        file, binding = file.with_stem(f"bind_{name}"), _BINDING.format(entry=entry, name=name)
        if not file.exists():
            write_atomically(file, binding)
    units = [str(file), *(str(file.parent / each) for each in beside)]
    return getattr(built(name, units, file.parent, options), name)


def built(name: str, units: list[str], folder: Path, options: Options) -> Any:
    from torch.utils import cpp_extension

    return cpp_extension.load(f"candidate_{name}", units, **flags(folder, options))


def flags(folder: Path, options: Options) -> dict[str, Any]:
    """Returns the compiler's flags, as torch's builder and tvm-ffi's both take them."""
    return {
        "extra_cflags": ["-O3", *options.get("cflags", ())],
        "extra_cuda_cflags": ["-O3", *options.get("cuda_cflags", ())],
        "extra_ldflags": list(options.get("ld_flags", ())),
        "extra_include_paths": [str(folder)],
    }


def architecture() -> str:
    """Returns the GPU's architecture, such as 9.0a.

    From Hopper on, the tensor cores' instructions need the suffix.
    """
    major, minor = torch.cuda.get_device_capability()
    return f"{major}.{minor}{'a' if major >= 9 else ''}"
