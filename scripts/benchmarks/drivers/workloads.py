"""Ranks what people really run: a profiler's traces, a training step with AdamW, and `generate()`.

python scripts/benchmarks workloads record FOLDER
python scripts/benchmarks workloads trace FILE [OVERRIDE ...]
python scripts/benchmarks workloads train|generate [INCUMBENT]

`record` writes traces of an eager training step, a compiled forward pass and a decode loop, and
prints the GPU time that torch's profiler gives for each. All use four layers of a Llama with 1B's
sizes, and need transformers.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import DeviceType, profile

import harness
from benchmarks import launching
from benchmarks.drivers.optimizing import llama
from benchmarks.printing import off, table

_LAYERS, _TRAINED, _BATCH, _PROMPT, _NEW_TOKENS = 4, 4096, 32, 512, 32
_WHERE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def workload(name: str) -> Callable[[], Any]:
    model = llama(_WHERE, _LAYERS)
    sizes = (_BATCH, _PROMPT) if name == "generate" else (1, _TRAINED)
    tokens = torch.randint(1, model.config.vocab_size, sizes, device=_WHERE)
    if name == "generate":
        lengths = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS}
        return lambda: model.eval().generate(tokens, do_sample=False, pad_token_id=0, **lengths)
    if name == "compiled":
        compiled = torch.compile(model.eval().requires_grad_(False))
        return lambda: compiled(tokens)
    optimiser = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimiser.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    return step


def record(folder: str, *names: str) -> None:
    rows = []
    for name in names or ("train", "compiled", "generate"):
        call = workload(name)
        for _ in range(3):
            call()
        if _WHERE.type == "cuda":
            torch.cuda.synchronize()
        with profile(record_shapes=True) as seen:
            call()
        seen.export_chrome_trace(str(Path(folder, f"{name}.json.gz")))
        kernels = (each for each in seen.events() if each.device_type == DeviceType.CUDA)
        time_us = sum(each.device_time for each in kernels if not each.is_user_annotation)
        rows.append([name, f"{time_us:,.0f}"])
    table("trace|GPU µs", rows)


def trace(file: str, *overrides: str) -> None:
    lines = launching.harness("rank", "task=trace", f"task.path={file}", *overrides, may_fail=True)
    print(launching.printed_by("show", lines[0]["tags"]["sweep"]))
    regions = [each["metrics"] for each in lines]
    timed = [each for each in regions if "eager.time_us" in each]
    then_us = sum(each["trace_us"] for each in timed)
    now_us = sum(each["calls"] * each["eager.time_us"] for each in timed)
    sums = [sum(e["trace_us"] for e in regions if key in e) for key in ("calls", "floor_us")]
    row = [str(len(regions)), *(f"{us:,.0f}" for us in sums), off(now_us, then_us) if timed else ""]
    table("rows|their µs|rebuilt µs|timed alone, to the trace", [row])


def ranked(name: str, incumbent: str = "eager") -> None:
    frame = harness.rank(workload(name), incumbent=incumbent, timer={"max_s": 0.1})
    print(launching.printed_by("show", frame.attrs["run_id"]))
    for run_id in frame.query("region == 'optimiser'").run_id:
        print(launching.printed_by("replay", run_id, "incumbent=[eager,library]"))
    us = frame.attrs
    busy_us = us.get("model_busy_us", us["model_us"])
    figures = [f"{each:,.0f}" for each in (us["model_us"], busy_us)]
    row = [name, str(len(frame)), *figures, off(us["regions_us"], busy_us)]
    table("call|regions|eager µs|busy µs|regions to busy", [row])


def main(job: str, *words: str) -> None:
    if job in ("train", "generate"):
        ranked(job, *words)
    else:
        {"record": record, "trace": trace}[job](*words)
