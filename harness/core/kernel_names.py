"""Shortens a kernel's name, which can run to a thousand characters of template arguments."""

import re

from harness.system.text import shortened

_MOST_CHARACTERS = 60
_WRAPPER = re.compile(r"elementwise_kernel|^reduce_kernel|^Kernel\d?$|^device_kernel")
_WRAPPED = re.compile(r"(?<!inary)(?<!nary)Functor|_kernel(_cuda|_impl)?$|Ops$|^cutlass_|^Gemm")


def short_kernel_name(name: str) -> str:
    """Returns a kernel's name without namespaces and arguments.

    A mere wrapper is given with what it wraps.
    """
    if name.startswith(("Memcpy", "Memset")):
        return name
    plain = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    words = _mangled_words(name) or re.findall(r"[A-Za-z_]\w*(?![\w:])", plain) or [name]
    inner = [w for w in words[1:] if _WRAPPED.search(w) and not w.startswith("gpu_")]
    short = f"{words[0]}<{inner[0]}>" if inner and _WRAPPER.search(words[0]) else words[0]
    return shortened(short, _MOST_CHARACTERS)


def _mangled_words(name: str) -> list[str]:
    """Returns the words of a mangled name, without its namespaces.

    The profiler leaves the longest names as the C++ compiler wrote them: 7cutlass6Kernel.
    """
    words, rest, own = [], name if name.startswith("_Z") else "", None
    while length := re.search(r"[1-9][0-9]*", rest):
        end = length.end() + int(length[0])
        words.append(rest[length.end() : end])
        rest = rest[end:]
        if own is None and not rest[:1].isdigit():
            own = len(words) - 1  # those before it are namespaces
    return words[own:]
