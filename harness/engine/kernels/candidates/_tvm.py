"""Turns what TVM's users write into something that can be called on torch's tensors."""

import ctypes
import importlib
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.engine.kernels.candidates import extension


def is_from_tvm(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("tvm", "tvm_ffi")


def import_tvm() -> Any:
    try:
        tvm = importlib.import_module("tvm")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}. Install the harness's tvm extra.") from error
    if tvm.base._RUNTIME_ONLY and torch.cuda.is_available():
        # A module that was exported without a driver holds CUDA source, to be compiled as it loads.
        runtime = Path(tvm.__path__[0], "lib", "libtvm_runtime_cuda.so")
        ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)
        tvm.register_global_func("tvm_callback_cuda_compile", _nvcc, override=True)
    return tvm


def compiled(function: Any, device: torch.device) -> Callable[..., Any]:
    """Compiles a TVM function for the device. One that is compiled already is returned as it is."""
    tvm = import_tvm()
    if isinstance(function, tvm.tirx.PrimFunc):
        function = tvm.IRModule({"main": function})
    if isinstance(function, tvm.IRModule):
        on_gpu = device.type == "cuda"
        target = tvm.target.Target({"kind": "cuda", "arch": _architecture()} if on_gpu else "llvm")
        with target:
            function = tvm.compile(function, target=target, tir_pipeline="tirx").jit()
        if on_gpu and not function.imports:
            raise RuntimeError("the function binds no threads, so it has no code for the GPU")
    call: Callable[..., Any] = function
    return call


def _architecture() -> str:
    return f"sm_{extension.architecture().replace('.', '')}"


def _nvcc(code: str, *_: Any) -> bytearray:
    architecture = _architecture()
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.cu"), Path(folder, "kernel.fatbin")
        source.write_text(code, encoding="utf-8")
        target = f"-gencode=arch={architecture.replace('sm', 'compute')},code={architecture}"
        command = ["nvcc", "--fatbin", "-O3", target, "-o", str(binary), str(source)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return bytearray(binary.read_bytes())
