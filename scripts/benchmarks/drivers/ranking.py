"""Ranks whole models on the GPU, and applies the winners.

python scripts/benchmarks ranking [MODEL ...] [OVERRIDE ...]

It needs transformers and timm, and no network. Each model is ranked by two commands, the first
from empty caches.
"""

import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.launching import empty_caches, harness, timed
from benchmarks.printing import off, table
from harness.core.codec import decode
from harness.core.run import Run
from harness.core.spec import Spec
from harness.pipeline.rank import MODEL
from harness.system.folders import cache_folder
from harness.tracking.finding import find_run

_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128256}
_LLAMA |= {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
_SMALL = _LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_MOE = {"model_type": "olmoe", "architectures": ["OlmoeForCausalLM"], "intermediate_size": 1024}
# A config, where the library's defaults are those of the model named here, or a name of timm's.
MODELS = {
    "llama3_8b": (_LLAMA, "prefill"),
    "llama3_8b_decode": (_LLAMA, "decode"),
    "llama3_1b": (_SMALL, "prefill"),
    "llama3_1b_train": (_SMALL, "train"),
    "olmoe": (_MOE, "prefill"),
    "vit_b": ({"model_type": "vit", "architectures": ["ViTForImageClassification"]}, "prefill"),
    "resnet50": ("resnet50", "prefill"),
    "llama3_4_layers_train": (_LLAMA | {"num_hidden_layers": 4}, "train"),
}


def words_for(name: str, folder: Path) -> list[str]:
    model, phase = MODELS[name]
    if isinstance(model, str):
        return ["task=timm", f"task.model={model}", f"task.phase={phase}"]
    (folder / name).mkdir(exist_ok=True)
    (folder / name / "config.json").write_text(json.dumps(model))
    return ["task=hf", f"task.model={folder / name}", f"task.phase={phase}"]


def flops_by_torch(model: bytes) -> int:
    import torch
    from torch.utils.flop_counter import FlopCounterMode, flop_registry

    from harness.engine.tasks.loading import load_task
    from harness.engine.trials.survey import inputs_of

    spec = decode(Spec, json.loads(model))
    where = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    task = load_task(spec, cache_folder(), where)
    inputs = inputs_of(task, spec, where)
    # Its formula for attention raises on grouped heads.
    left_out = {each: lambda *_, **__: 0 for each in flop_registry if "attention" in str(each)}
    with FlopCounterMode(display=False, custom_mapping=left_out) as counter:
        task.reference(*inputs)
    return counter.get_total_flops()


def flops_off(ranking_id: str) -> str:
    """Returns how far the regions' matmul FLOPs lie from torch's own count.

    Torch counts what attention's mask hides, and no grouped product, so both are left out.
    """
    records, ranking = find_run(ranking_id, print)
    specs = [records.spec(run) for run in records.points(ranking)]
    ours = sum(
        spec.region.calls * sum(spec.work.matrix_flops.values())
        for spec in specs
        if not spec.region.name.startswith("attention")
        and "grouped_mm" not in spec.sources.texts[spec.sources.entry]
    )
    # A process of its own, since this one would stay on the GPU beside the next timings.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        theirs = pool.submit(flops_by_torch, records.files(ranking)[MODEL]).result()
    return off(ours, theirs)


def times_of(ranking: Run) -> list[str]:
    us = ranking.metrics
    keys = "model_us", "model_busy_us", "model_compiled_us", "predicted_us", "applied_us"
    shown = [f"{us[key]:,.0f}" if key in us else "" for key in keys]
    applied = off(us["applied_us"], us["predicted_us"]) if "applied_us" in us else ""
    return [*shown, off(us["regions_us"], us.get("model_busy_us", us["model_us"])), applied]


def row(name: str, folder: Path, overrides: list[str]) -> list[str]:
    words = "rank", *words_for(name, folder), *overrides
    seconds = [f"{timed(*words)[1]:.0f}" for _ in range(2)]
    records, ranking = find_run("latest", print)
    if "rank.obstacle" not in ranking.tags:
        harness("apply", ranking.run_id, "--out", str(folder / f"fast_{name}"))
    times = times_of(find_run(ranking.run_id, print)[1])
    return [name, str(len(records.points(ranking))), *seconds, *times, flops_off(ranking.run_id)]


def main(*words: str) -> None:
    overrides, rows = [word for word in words if "=" in word], []
    for name in [word for word in words if "=" not in word] or MODELS:
        with tempfile.TemporaryDirectory() as folder, empty_caches():
            rows.append(row(name, Path(folder), overrides))
    times = "eager µs|busy µs|compiled µs|predicted µs|applied µs"
    errors = "regions to busy|applied to predicted|FLOPs to torch's"
    table(f"model|regions|first s|again s|{times}|{errors}", rows)
