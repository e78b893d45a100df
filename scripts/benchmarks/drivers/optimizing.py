"""Times a package's `optimize` in the loops that people run: `generate()` and a training step.

python scripts/benchmarks optimizing PACKAGE generate|train [LAYERS]

PACKAGE is what `harness apply` wrote for `llama3_1b` or `llama3_1b_train` of the driver `ranking`.
It needs transformers, and Liger for `train`. All forms have the same weights, and take turns.
"""

import copy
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

_PROMPT, _NEW_TOKENS, _TRAINED = 4096, 16, 4096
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


def main(folder: str, job: str, layers: str = "16") -> None:
    sys.path.insert(0, str(Path(folder).absolute().parent))
    package, device = importlib.import_module(Path(folder).name), open_device("auto")
    model = llama(device.torch_device, int(layers))
    forms = {"eager": lambda e: e, "torch.compile": compiled, "optimize": package.optimize}
    if job == "train":
        forms["optimize, with Liger everywhere"] = lambda each: with_liger(package, each)
        forms["Liger's own patching"] = patched_by_liger
    size, make = (_TRAINED, training) if job == "train" else (_PROMPT, generating)
    tokens = torch.randint(1, model.config.vocab_size, (1, size), device=device.torch_device)
    models = {name: form(copy.deepcopy(model)) for name, form in forms.items()}
    calls = {name: make(each, tokens) for name, each in models.items()}
    expected, notes = calls["eager"](), {}
    for name, call in calls.items():
        call()
        found = call()
        if job == "train":
            notes[name] = f"{distance(found, expected):.2g}"
        else:
            same = int((found[1] == expected[1]).cumprod(-1).sum())
            notes[name] = f"{distance(found[:1], expected[:1]):.2g}, {same} tokens the same"
        if hasattr(models[name].forward, "report"):
            print(f"{name}:\n{models[name].forward.report()}\n")
    rows = [
        [
            each.name,
            *(f"{us:,.0f}" for us in (each.time_us, each.low_us, each.high_us)),
            notes[each.name],
        ]
        for each in time_whole(dict(calls), device, TimerSettings(max_s=5))
    ]
    print(device.info().name)
    table("form|µs|from|to|error", rows)
