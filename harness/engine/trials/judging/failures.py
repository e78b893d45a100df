"""Words a candidate's failure, so that a compiler's own message is in it."""

import linecache
import re
import sys
import traceback
from pathlib import Path
from types import FrameType, ModuleType

from harness.system.errors import BadInput, explain

_MOST_DETAIL = 100_000
_MOST_ERROR_LINES = 8


def failure_of(error: BaseException) -> tuple[str, str]:
    """Returns a short reason for the error, and its whole traceback."""
    detail = "".join(traceback.format_exception(error))[-_MOST_DETAIL:]
    # A build's message begins with its command lines, which are longer than a reason may be.
    complaints = re.findall(r"^\S*[:(]\d+\S* (?:fatal )?error\b.*", detail, re.MULTILINE)
    if complaints and "Error building extension" in detail:
        lines = [re.sub(r"^\S*/", "", line) for line in dict.fromkeys(complaints)]
        return "\n".join(["it does not compile:", *lines[:_MOST_ERROR_LINES]]), detail
    if isinstance(error, BadInput):  # from importing it, with the place already
        return str(error), detail
    root = _chain(error)[-1]
    said = explain(error, 1500)
    if str(root).strip() not in said:
        said += f"\n{explain(root, 1500)}"
    return _place(error) + said, detail


def _place(error: BaseException) -> str:
    """Returns the innermost line of the candidate's own files that the error came through."""
    module = sys.modules.get("harness_candidate")
    folder = Path(getattr(module, "__file__", None) or "/nowhere/").parent
    lines = []
    for each in _chain(error):
        for frame, number in traceback.walk_tb(each.__traceback__):
            file = Path(frame.f_code.co_filename)
            if file.is_relative_to(folder) and not _is_of_a_library(frame):
                lines.append(f"{file}, line {number}: ")
        lines += _in_triton_source(each)
    return lines[-1] if lines else ""


def _chain(error: BaseException) -> list[BaseException]:
    return [error, *(_chain(error.__cause__) if error.__cause__ else ())]


def _is_of_a_library(frame: FrameType) -> bool:
    """Says whether the frame is of the harness or of a package, which may be in the same folder."""
    is_ours = str(frame.f_globals.get("__name__")).startswith("harness.")
    return is_ours or "-packages" in frame.f_code.co_filename


def _in_triton_source(error: BaseException) -> list[str]:
    """Returns the line of a Triton compile error, which counts from the kernel's own `def`."""
    source, node = getattr(error, "src", None), getattr(error, "node", None)
    if not (isinstance(source, str) and hasattr(node, "lineno")):
        return []
    wanted = [line.strip() for line in source.strip().splitlines()]
    for module in list(sys.modules.values()):
        file = str(vars(module).get("__file__")) if isinstance(module, ModuleType) else ""
        if not file.endswith(".py") or "-packages" in file or not _uses_triton(module):
            continue
        lines = [line.strip() for line in linecache.getlines(file)]
        for start in (at for at, line in enumerate(lines) if line == wanted[0]):
            if lines[start : start + len(wanted)] == wanted:
                return [f"{file}, line {start + node.lineno}: "]  # type: ignore[union-attr]
    return []


def _uses_triton(module: ModuleType) -> bool:
    return any(type(each).__module__.startswith("triton.") for each in vars(module).values())
