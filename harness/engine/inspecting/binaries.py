"""Finds a kernel's compiled code: among Triton's loaded kernels, or in a user's own library."""

import dataclasses
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.core.kernel_names import short_kernel_name
from harness.core.kernels import Resources
from harness.engine.internals import demangled, loaded_triton_kernels

_DUMP_S = 20
_SYSTEM = re.compile(r"-packages/|/lib-dynload/|^/(usr|lib|lib64)/|/lib(cu|nv)")
_PRODUCT_IN_PTX = re.compile(r"\b(wgmma\.mma|mma\.s|wmma\.mma|tcgen05\.mma)")
_PRODUCT_IN_SASS = re.compile(r"\b([HIDQBO]G?MMA|UTC\w*MMA)\b")


@dataclass(frozen=True)
class Binary:
    name: str
    registers: int
    spill_bytes: int
    threads: int | None = None
    tensor_cores: bool | None = None
    file: str = ""
    code: str = ""


def own_libraries(known: Collection[Path] = ()) -> tuple[Path, ...]:
    """Returns this process's other libraries, without those of the system and of packages."""
    mapped = re.findall(r" (/.*\.so)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    own = (Path(each) for each in dict.fromkeys(mapped) if not _SYSTEM.search(each))
    return tuple(each for each in own if each not in known)


def binaries_of(kernels: Sequence[Resources], libraries: Sequence[Path]) -> list[Binary]:
    names = {each.name for each in kernels}
    binaries = list(_of_triton(names)) if any(map(str.isidentifier, names)) else []
    if {each.name for each in kernels if each.is_own} - {each.name for each in binaries}:
        binaries += [each for library in libraries for each in binaries_in(library)]
    return binaries


def binary_of(kernel: Resources, binaries: Sequence[Binary]) -> Binary | None:
    """Returns the binary that ran or, where tuning left several that fit, what they share."""
    fitting = {
        each
        for each in binaries
        if (each.name, each.registers) == (kernel.name, kernel.registers)
        and each.threads in (None, kernel.threads)
    }
    if len({(each.spill_bytes, each.tensor_cores) for each in fitting}) != 1:
        return None
    one = next(iter(fitting))
    variants = [f"// One of {len(fitting)} tuned variants.\n{each.code}" for each in fitting]
    return one if len(fitting) == 1 else dataclasses.replace(one, code="\n".join(sorted(variants)))


def binaries_in(library: Path) -> Iterator[Binary]:
    """Yields the kernels in a library. There are none without cuobjdump."""
    dump = _dump(library)
    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", dump)
    listings = re.findall(r"Function : (\S+)\n(.*?\n)\s+\.{10,}\n", dump, re.DOTALL)
    # Each architecture has its own of both, in the same order.
    for index, (mangled, registers, stack) in enumerate(usage):
        nth = sum(each[0] == mangled for each in usage[:index])
        own = [text for name, text in listings if name == mangled][nth : nth + 1]
        code, name = re.sub(r"\s*/\* 0x\w{16} \*/", "", "".join(own)), demangled(mangled)
        uses = bool(_PRODUCT_IN_SASS.search(code)) if code else None
        file = f"{short_kernel_name(name)}.sass"
        yield Binary(name, int(registers), int(stack), None, uses, file, code)


def _dump(library: Path) -> str:
    triton = importlib.util.find_spec("triton")
    bundled = (
        [Path(triton.origin).parent / "backends/nvidia/bin"] if triton and triton.origin else []
    )
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    path = os.pathsep.join(map(str, [os.environ.get("PATH", os.defpath), toolkit, *bundled]))
    if not (program := shutil.which("cuobjdump", path=path)):
        return ""
    command, variables = [program, "-res-usage", "-sass", str(library)], os.environ | {"PATH": path}
    options = {"capture_output": True, "text": True, "env": variables, "timeout": _DUMP_S}
    return str(subprocess.run(command, check=False, **options).stdout)  # type: ignore[call-overload]


def _of_triton(names: set[str]) -> Iterator[Binary]:
    for kernel in (each for each in loaded_triton_kernels() if each.name in names):
        ptx = getattr(kernel, "asm", {}).get("ptx", "")
        warps = getattr(kernel, "metadata", kernel).num_warps
        uses = bool(_PRODUCT_IN_PTX.search(ptx)) if ptx else None
        # Triton counts local memory in words.
        facts = kernel.n_regs, 4 * kernel.n_spills, 32 * warps, uses
        yield Binary(kernel.name, *facts, f"{kernel.name}.ptx", ptx)
