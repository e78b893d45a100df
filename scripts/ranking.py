"""Ranks whole models on the GPU, applies the winners, and prints the figures as Markdown.

.venv/bin/python scripts/ranking.py [MODEL ...] [OVERRIDE ...]

It needs transformers, and no network. The first of each model's two rankings has empty caches.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmark import harness, off, table

_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256}
_LLAMA |= {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
_MOE = {"model_type": "olmoe", "architectures": ["OlmoeForCausalLM"], "intermediate_size": 1024}
# Where a config says nothing, the library's defaults are those of the model named here.
MODELS = {
    "llama3_8b": (_LLAMA, "prefill"),
    "llama3_8b_decode": (_LLAMA, "decode"),
    "olmoe": (_MOE, "prefill"),
    "vit_b": ({"model_type": "vit", "architectures": ["ViTForImageClassification"]}, "prefill"),
    "resnet50": (
        {"model_type": "resnet", "architectures": ["ResNetForImageClassification"]},
        "prefill",
    ),
    "llama3_4_layers_train": (_LLAMA | {"num_hidden_layers": 4}, "train"),
}


def row(name: str, folder: Path, overrides: list[str]) -> list[str]:
    config, phase = MODELS[name]
    (folder / name).mkdir()
    (folder / name / "config.json").write_text(json.dumps(config))
    os.environ["HARNESS_CACHE"] = str(folder / f"{name}-cache")
    seconds = []
    for _ in range(2):
        started = time.monotonic()
        regions = harness(
            "rank", "task=hf", f"task.model={folder / name}", f"task.phase={phase}", *overrides
        )
        seconds.append(f"{time.monotonic() - started:.0f}")
    [ranking] = harness("apply", "latest", "--out", str(folder / f"fast_{name}"))
    us = ranking["metrics"]
    busy_us = us.get("model_busy_us", us["model_us"])
    shown = (
        us.get(key, 0)
        for key in ("applied_eager_us", "model_compiled_us", "predicted_us", "applied_us")
    )
    errors = off(us["regions_us"], busy_us), off(us["applied_us"], us["predicted_us"])
    return [name, str(len(regions)), *seconds, *(f"{each:,.0f}" for each in shown), *errors]


def main(*words: str) -> None:
    overrides = [word for word in words if "=" in word]
    with tempfile.TemporaryDirectory() as folder:
        names = [word for word in words if "=" not in word] or MODELS
        rows = [row(name, Path(folder), overrides) for name in names]
    times = "eager µs|compiled µs|predicted µs|applied µs"
    table(f"model|regions|first s|again s|{times}|regions to busy|applied to predicted", rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
