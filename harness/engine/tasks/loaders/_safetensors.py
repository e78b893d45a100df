"""Reads one tensor of a safetensors file. A worker may have no package but torch."""

import json
from pathlib import Path

import torch

from harness.system.errors import BadInput

_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def read_tensor(path: Path, key: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > path.stat().st_size:
                raise ValueError("it may be a Git LFS pointer")
            entry = json.loads(file.read(length))[key]
            start, end = entry["data_offsets"]
            file.seek(8 + length + start)
            data = bytearray(file.read(end - start))
        if entry["shape"] != shape:
            raise ValueError(f"its shape is {entry['shape']}, and the axes give {shape}")
        if (stored := _DTYPES.get(entry["dtype"])) != dtype:
            raise ValueError(f"it holds {stored or entry['dtype']}, and {dtype} is declared")
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return flat.reshape(shape)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise BadInput(f"{path}: expected a safetensors file with {key!r}: {error}") from error
