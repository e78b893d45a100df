"""A language model with its real weights, as people use one."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.engine.swapping.models import Regions, use_of

pytestmark = [pytest.mark.slow, pytest.mark.integration]
NAME, NORMS = "distilbert/distilgpt2", 13
PROMPTS = [
    ["The capital of France is", "Hello"],
    ["A kernel is", "In the beginning there was nothing but a long and quiet", "One two"],
    ["Once upon a time, in a land far away from here, there lived a", "Rain"],
]


def add_norm(x, y, weight, bias):
    total = x + y
    return total, F.layer_norm(total, weight.shape, weight, bias)


@pytest.fixture
def loaded(tmp_path):
    """The model, its tokenizer, and its regions at a size that no test uses."""
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    except OSError:
        pytest.skip("needs the hub")
    tokenizer.pad_token = tokenizer.eos_token
    return model, tokenizer, Regions(tmp_path, model, torch.randint(100, (4, 32)))


def test_it_generates_the_same_tokens_for_padded_batches(loaded):
    model, tokenizer, regions = loaded
    fast, steps = regions.optimize(copy.deepcopy(model), add_norm_1=add_norm), 12
    options = {"do_sample": False, "max_new_tokens": steps, "min_new_tokens": steps}
    for prompts in PROMPTS:
        batch = tokenizer(prompts, return_tensors="pt", padding=True)
        assert torch.equal(fast.generate(**batch, **options), model.generate(**batch, **options))
    use = use_of(fast, "add_norm_1")
    assert (use.calls, use.faults) == (len(PROMPTS) * steps * NORMS, ())


def test_twenty_steps_of_lora_follow_eagers_loss(loaded):
    peft = pytest.importorskip("peft")
    base, tokenizer, regions = loaded
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True)
    model = peft.get_peft_model(base, config).eval()  # without dropout, so that losses compare
    fast, losses = regions.optimize(copy.deepcopy(model), add_norm_1=add_norm), []
    for each in (model, fast):
        optimiser = torch.optim.AdamW([e for e in each.parameters() if e.requires_grad], 3e-3)
        losses.append([])
        for step in range(20):
            batch = tokenizer(PROMPTS[step % 2], return_tensors="pt", padding=True)
            labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
            (loss := each(**batch, labels=labels).loss).backward()
            optimiser.step()
            optimiser.zero_grad()
            losses[-1].append(loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=2e-3)
    assert losses[0][-2] < 0.8 * losses[0][0]
    use = use_of(fast, "add_norm_1")
    assert (use.calls, use.faults) == (20 * NORMS, ())
    assert use.backward_calls == 20 * (NORMS - 1)  # nothing before the first is trained
