"""Calls the kernel of kernels.cu that `limit` names. They need no header of torch's."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch

_BUILT = tempfile.TemporaryDirectory()


@functools.cache
def _library():
    source, built = Path(__file__).with_name("kernels.cu"), Path(_BUILT.name, "kernels.so")
    flags = "-arch=native", "-shared", "-Xcompiler=-fPIC"
    subprocess.run(["nvcc", *flags, source, "-o", built], check=True)
    return ctypes.CDLL(str(built))


def run(_, x, other=None, *, limit):
    y = torch.empty_like(x)
    tensors = (ctypes.c_void_p(e.data_ptr()) for e in (x, x if other is None else other, y))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    getattr(_library(), limit)(*tensors, *x.shape, stream)
    return y
