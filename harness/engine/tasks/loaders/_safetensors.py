"""Reads one tensor of a safetensors file. A worker may have no package but torch."""

import json
from pathlib import Path

import torch

from harness.system.errors import BadInput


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
        return torch.frombuffer(data, dtype=dtype).reshape(shape)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise BadInput(f"{path}: expected a safetensors file with {key!r}: {error}") from error
