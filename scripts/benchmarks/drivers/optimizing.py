"""Times a package's `optimize` on a prefill, in `generate()` and in a training step.

python scripts/benchmarks optimizing PACKAGE prefill|generate|train [LAYERS [EARLIER]]

PACKAGE is what `harness apply` wrote for `llama3_1b` or `llama3_1b_train` of the driver `ranking`.
EARLIER is another release's package for the prefill. It needs transformers, and Liger for `train`.
All forms have the same weights, and take turns.
"""

import copy
import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.drivers.ranking import MODELS
from benchmarks.printing import table
from harness.core.request import TimerSettings
from harness.engine.timing.devices import open_device
from harness.engine.trials.whole import distance, time_whole

_TOKENS, _NEW_TOKENS = 4096, 16
_IN_A_ROW = 4
_LIGER_TAKES = ("norm_", "add_norm_", "swiglu_")
Call = Callable[[], list[torch.Tensor]]


def llama(where: torch.device, layers: int = 16) -> Any:
    import transformers

    torch.manual_seed(0)
    with where:
        config = transformers.LlamaConfig.from_dict(
            MODELS["llama3_1b"][0] | {"num_hidden_layers": layers}
        )
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def compiled(model: Any) -> Any:
    model.compile()
    return model


def patched_by_liger(model: Any) -> Any:
    """Returns the model with Liger's norms, SwiGLU and fused loss.

    Its rotary embedding is left out, since that would change every Llama in the process.
    """
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(rope=False, model=model)
    return model


def with_liger(package: Any, model: Any) -> Any:
    """Returns the model with Liger in each region that it has a kernel for, faster or not."""
    kernels = {e: "liger" if e.startswith(_LIGER_TAKES) else "eager" for e in package.KERNELS}
    return package.Package(Path(package.__file__).parent, package.DEVICE).optimize(
        model, kernels, graph=False, compiled=True
    )


def prefilling(model: Any, tokens: torch.Tensor) -> Call:
    return torch.no_grad()(lambda: [model.eval()(tokens, use_cache=True).logits])


def generating(model: Any, tokens: torch.Tensor) -> Call:
    """Returns a call that gives the scores of the first new token, and all the tokens."""
    options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}

    def call() -> list[torch.Tensor]:
        output = model.eval().generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        return [output.logits[0], output.sequences[:, -_NEW_TOKENS:]]

    return call


def training(model: Any, tokens: torch.Tensor) -> Call:
    """Returns a forward and a backward pass that give the loss and the gradients."""

    def call() -> list[torch.Tensor]:
        model.train().zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        return [loss.detach(), *(each.grad for each in model.parameters())]

    return call


def imported(folder: str) -> Any:
    sys.path.insert(0, str(Path(folder).absolute().parent))
    return importlib.import_module(Path(folder).name)


def in_a_row(call: Call) -> None:
    """Makes several calls, so that the host prepares each while the GPU runs the one before."""
    for _ in range(_IN_A_ROW):
        call()


def main(folder: str, job: str, layers: str = "16", earlier: str = "") -> None:
    package, device = imported(folder), open_device("auto")
    model = llama(device.torch_device, int(layers))
    forms = {"eager": lambda e: e, "torch.compile": compiled, "optimize": package.optimize}
    if job == "train":
        forms["optimize, with Liger everywhere"] = lambda each: with_liger(package, each)
        forms["Liger's own patching"] = patched_by_liger
    make = {"prefill": prefilling, "generate": generating, "train": training}[job]
    tokens = torch.randint(1, model.config.vocab_size, (1, _TOKENS), device=device.torch_device)
    models = {name: form(copy.deepcopy(model)) for name, form in forms.items()}
    calls = {name: make(each, tokens) for name, each in models.items()}
    if earlier:
        replay = imported(earlier).accelerate(model.eval().requires_grad_(False), graph=True)
        calls["the earlier package"] = torch.no_grad()(lambda: [replay(tokens)])
    expected, notes = calls["eager"](), {}
    for name, call in calls.items():
        call()
        found = call()
        if job != "generate":
            notes[name] = f"{distance(found, expected):.2g}"
        else:
            same = int((found[1] == expected[1]).cumprod(-1).sum())
            notes[name] = f"{distance(found[:1], expected[:1]):.2g}, {same} tokens the same"
        if name.startswith("optimize"):
            print(f"{name}:\n{models[name].forward.report()}\n")
    settings = TimerSettings(max_s=3)
    alone = time_whole(dict(calls), device, settings)
    rows = [
        [
            each.name,
            *(f"{us or 0:,.0f}" for us in (each.time_us, each.low_us, each.high_us, each.busy_us)),
            notes[each.name],
        ]
        for each in alone
    ]
    print(device.info().name)
    table("form|µs|from|to|busy µs|error", rows)
    if job == "prefill":
        queued = {name: functools.partial(in_a_row, call) for name, call in calls.items()}
        times = time_whole(dict(queued), device, settings)
        rows = [[each.name, f"{(each.time_us or 0) / _IN_A_ROW:,.0f}"] for each in times]
        table(f"form|µs a call, of {_IN_A_ROW} in a row", rows)
