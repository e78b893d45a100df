"""A FlashInfer-Bench or SOL-ExecBench Solution: one JSON file that holds a kernel's sources."""

import json
import os
from pathlib import Path
from typing import Any

from harness.core.spec import Sources
from harness.engine.kernels.candidates import extension, python
from harness.engine.tasks.sources import folder_with, shown_path
from harness.system.errors import BadInput
from harness.system.files import read_text

SUFFIXES = (".json",)


def gather(path: Path) -> Sources:
    sources = Sources(path.name, {path.name: read_text(path)}, str(path.parent))
    _unpacked(sources)  # says what is wrong with it
    return sources


def load(sources: Sources, name: str | None, cache: Path, given: dict[str, Any]) -> Any:
    files, function, spec = _unpacked(sources)
    name = name or function
    if files.entry.endswith(python.SUFFIXES):
        return python.load(files, name, cache, given)
    # Always a copy: the build tools cannot take every character that a user's path may hold.
    folder = folder_with(Sources(files.entry, files.texts), cache)
    units = [str(folder / each) for each in files.texts if each.endswith(extension.SUFFIXES)]
    options = _options_of(spec, is_cuda=any(each.endswith(".cu") for each in units))
    if any("TVM_FFI_DLL_EXPORT" in text for text in files.texts.values()):
        return getattr(_with_tvm_ffi(units, folder, options), name)
    if not any("PYBIND11_MODULE" in text for text in files.texts.values()):
        # A file that another includes is compiled there.
        included = {Path(e).name for text in files.texts.values() for e in extension.included(text)}
        others = [each for each in files.texts if Path(each).name not in included]
        beside = [e for e in others if e.endswith(extension.SUFFIXES) and e != files.entry]
        return extension.bound(files, name, cache, options, beside)
    return getattr(extension.built(name, units, folder, options), name)


def writes_outputs(sources: Sources) -> bool | None:
    """Says whether the kernel has output arguments, or returns None if the file does not say."""
    said = _unpacked(sources)[2].get("destination_passing_style")
    return None if said is None else bool(said)


def _options_of(spec: dict[str, Any], is_cuda: bool) -> extension.Options:
    """Returns the Solution's flags, with those that its own benchmark's builder would add."""
    options = dict(spec.get("compile_options") or {})
    if is_cuda and isinstance(spec.get("compile_options"), dict):  # as SOL-ExecBench does
        options = {"ld_flags": ["-lcuda"], "cuda_cflags": ["--use_fast_math"]} | options
    elif is_cuda:
        options = {"ld_flags": ["-lcuda", "-lcublas"]}
    if is_cuda and (cutlass := os.environ.get("CUTLASS_DIR")):
        folders = [f"-I{Path(cutlass, each)}" for each in ("include", "tools/util/include")]
        options["cuda_cflags"] = [*options.get("cuda_cflags", ()), *folders]
    return options


def _with_tvm_ffi(units: list[str], folder: Path, options: extension.Options) -> Any:
    try:
        from tvm_ffi import cpp
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}. Its binding takes apache-tvm-ffi.") from error
    cuda = [each for each in units if each.endswith(".cu")]
    others = [each for each in units if each not in cuda]
    return cpp.load(
        "candidate", cpp_files=others, cuda_files=cuda, **extension.flags(folder, options)
    )


def _unpacked(sources: Sources) -> tuple[Sources, str, dict[str, Any]]:
    """Returns the Solution's files, its function's name, and its `spec`."""
    where = shown_path(sources)
    try:
        solution = json.loads(sources.texts[sources.entry])
        spec = solution["spec"]
        texts = {
            Path(each["path"]).as_posix(): each["content"] + "" for each in solution["sources"]
        }
        file, function = spec["entry_point"].split("::")
    except json.JSONDecodeError as error:
        raise BadInput(f"{where}, line {error.lineno}: expected JSON: {error.msg}.") from error
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadInput(
            f"{where}: expected a Solution, with spec.entry_point as FILE::FUNCTION, and sources "
            "that each have a path and a content."
        ) from error
    if (entry := Path(file).as_posix()) not in texts:
        raise BadInput(f"{where}: its entry point is in {file}, which is not among its sources.")
    if spec.get("destination_passing_style") not in (None, True, False):
        raise BadInput(f"{where}: expected true or false for destination_passing_style.")
    return Sources(entry, texts, sources.folder), function, spec
