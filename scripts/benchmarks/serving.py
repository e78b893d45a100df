"""Writes workloads of serving sizes beside copies of FlashInfer-Bench's attention definitions."""

import itertools
import json
import random
import shutil
import struct
from pathlib import Path

DEFINITIONS = (
    "gqa_paged/gqa_paged_decode_h32_kv8_d128_ps1",
    "gqa_ragged/gqa_ragged_prefill_causal_h32_kv8_d128",
    "mla_paged/mla_paged_decode_h16_ckv512_kpe64_ps1",
)


def write_tasks(definitions: Path, folder: Path) -> list[Path]:
    """Decoding has 64 sequences of 1,024 to 3,072 tokens, and prefill 16 of 512 to 1,536."""
    rng, paths = random.Random(0), []
    for name in DEFINITIONS:
        path = Path(shutil.copy(definitions / f"{name}.json", folder))
        count, mean = (64, 2048) if "decode" in name else (16, 1024)
        lengths = (rng.randint(mean // 2, mean * 3 // 2) for _ in range(count))
        starts = [0, *itertools.accumulate(lengths)]
        total, axes = starts[-1], {"len_indptr": count + 1}
        if "decode" in name:
            tensors = {"kv_indptr": starts, "kv_indices": rng.sample(range(total), total)}
            axes |= {"batch_size": count, "num_pages": total, "num_kv_indices": total}
        else:
            tensors = {"qo_indptr": starts, "kv_indptr": starts}
            axes |= {"total_q": total, "total_kv": total}
        stored = path.with_suffix(".safetensors")
        stored.write_bytes(_safetensors(tensors))
        inputs = {
            key: {"type": "safetensors", "path": stored.name, "tensor_key": key} for key in tensors
        }
        scale = {"sm_scale": {"type": "scalar", "value": 128**-0.5}}
        path.with_suffix(".jsonl").write_text(json.dumps({"axes": axes, "inputs": inputs | scale}))
        paths.append(path)
    return paths


def _safetensors(tensors: dict[str, list[int]]) -> bytes:
    header, data = {}, b""
    for name, values in tensors.items():
        span = [len(data), len(data) + 4 * len(values)]
        header[name] = {"dtype": "I32", "shape": [len(values)], "data_offsets": span}
        data += struct.pack(f"<{len(values)}i", *values)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data
