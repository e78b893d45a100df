"""Configs of real architectures, made tiny, as `task=hf` builds them."""

from pathlib import Path

import pytest
import torch

from harness.config.points import points_of
from harness.engine.tasks.models import model_sources

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 128, "num_key_value_heads": 2}
VISION = SMALL | {"image_size": 16, "patch_size": 8}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 128}
SAVED_IN_FP16 = {"text_config": TEXT | {"dtype": "float16"}, "dtype": "float16"}
SAVED_IN_FP16 |= {"vision_config": VISION | {"dtype": "float16", "model_type": "clip_vision_model"}}


def request_for(architecture, settings, *words):
    config = getattr(transformers, architecture).config_class(**settings)
    config.architectures = [architecture]
    config.save_pretrained("mine")
    [point] = points_of(["task=hf", f"task.model={Path('mine').absolute()}", *words])
    return point.request


def built(architecture, settings, *words, seq=8):
    """Returns the task's reference, and its inputs in fp32."""
    sources = model_sources(request_for(architecture, settings, *words).task)
    exec(sources.texts[sources.entry], names := {})
    sizes = {"batch": 2, "seq": seq} if "seq" in names["SHAPE"] else {"batch": 2}
    return names, names["make_inputs"](**sizes, dtype=torch.float32, device=torch.device("cpu"))


@pytest.mark.parametrize(
    ("architecture", "settings", "shape"),
    [
        ("CLIPModel", {"text_config": TEXT, "vision_config": VISION}, (2, 2)),
        ("SiglipModel", {"text_config": TEXT, "vision_config": VISION}, (2, 2)),
        ("VideoMAEModel", VISION | {"num_frames": 4}, (2, 8, 32)),
        ("BartForSequenceClassification", BART, (2, 3)),
        ("LlavaForConditionalGeneration", SAVED_IN_FP16, (2, 8, 128)),
    ],
)
def test_it_runs_with_every_weight_in_the_dtype_that_was_asked_for(architecture, settings, shape):
    names, inputs = built(architecture, settings)
    assert {each.dtype for each in inputs[0].parameters()} == {torch.float32}
    assert names["reference"](*inputs).shape == shape


def test_a_recurrent_models_decoding_leaves_its_cache_as_it_was():
    names, inputs = built("MambaForCausalLM", TEXT, "task.phase=decode")
    with torch.no_grad():
        assert torch.equal(names["reference"](*inputs), names["reference"](*inputs))


@pytest.mark.parametrize(
    ("architecture", "settings", "said"),
    [
        ("LlamaForCausalLM", TEXT | {"quantization_config": {"quant_method": "fp8"}}, "(fp8)"),
        ("LlavaForConditionalGeneration", SAVED_IN_FP16, "its vision tower does not run"),
    ],
)
def test_a_run_and_a_ranking_say_how_the_model_is_not_the_served_one(
    cli, architecture, settings, said
):
    request_for(architecture, settings)
    words = "task=hf", "task.model=mine", "task.shape.seq=8", "hardware=h100_sxm"
    for command in (words, ("rank", *words)):
        assert said in " ".join(cli(*command).out.split())


def test_experts_in_fp16_are_ranked_for_a_card_that_is_not_here(cli):
    request_for("MixtralForCausalLM", TEXT | {"num_local_experts": 4})
    words = "task.model=mine", "task.shape.seq=64", "task.dtype=fp16", "hardware=h100_sxm"
    done = cli("rank", "task=hf", *words)
    assert (done.status, "Failed" in done.out) == (0, False), done.err


def test_training_with_a_learned_attention_bias_is_ranked_for_a_card_that_is_not_here(cli):
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 1}
    request_for("T5EncoderModel", sizes | {"vocab_size": 128, "is_encoder_decoder": False})
    words = "task.model=mine", "task.phase=train", "task.shape.seq=64", "hardware=h100_sxm"
    done = cli("rank", "task=hf", *words, "--json")
    assert done.status == 0, done.err
    flops = [e["metrics"]["flops"] for e in done.lines if "attention" in e["params"]["region"]]
    # Two products forward and five backward, for each pair of a query and a key.
    assert sorted(flops) == [2 * 64 * 64 * (2 * 16 * products + 5) for products in (2, 5)]
