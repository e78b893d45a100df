"""A model of transformers', with random weights."""

import inspect
import json
from typing import Any

import torch
import transformers

CONFIG, PHASE = "{}", ""
REMOTE_CODE = ""  # the model's name or folder, if its own code may run
DTYPES = ("bf16", "fp16", "fp32")


def make_inputs(
    batch: int, seq: int = 0, *, dtype: torch.dtype, device: torch.device
) -> tuple[Any, ...]:
    """When decoding, the cache holds all of the `seq` tokens but the last."""
    model = _model(dtype).train(PHASE == "train").requires_grad_(PHASE == "train")
    text = model.config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or seq
    if seq > positions > 0 and not getattr(text, "rope_parameters", None):
        raise ValueError(f"the model takes at most {positions} tokens, and seq is {seq}")
    if PHASE == "decode":
        return model, *_for_decoding(model, batch, seq)
    given = [_first_input(model, batch, seq, dtype)]
    if model.config.is_encoder_decoder and seq:
        length = min(seq, getattr(text, "max_target_positions", seq))
        given.append(torch.randint(text.vocab_size, [batch, length]))
    elif _pairs_text_with_images(model):
        given.append(_pixels(model.config, batch, dtype))
    return model, *given


def reference(model: Any, first: torch.Tensor, second: Any = None) -> Any:
    # Without a cache, transformers gives compiled attention a dense mask in place of `is_causal`.
    options = {"use_cache": True} if model.can_generate() else {}
    if PHASE == "decode":
        cache = transformers.DynamicCache(config=model.config)
        for layer, state in zip(cache.layers, second, strict=True):
            # A recurrent layer keeps its states in dicts, and writes into them.
            vars(layer).update(
                {k: _cloned(e) if isinstance(e, dict) else e for k, e in state.items()}
            )
        return _with_cache(model, first, cache)
    if second is not None:
        options["decoder_input_ids" if model.config.is_encoder_decoder else "pixel_values"] = second
    output = model(**{model.main_input_name: first}, **options)[0]
    if PHASE != "train":
        return output
    scores = output.flatten(0, -2).float()
    labels = torch.arange(len(scores), device=scores.device) % scores.shape[-1]
    loss = torch.nn.functional.cross_entropy(scores, labels)
    gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return loss.detach(), *(each for each in gradients if each is not None)


def _cloned(states: dict[Any, Any]) -> dict[Any, Any]:
    return {key: each.clone() if torch.is_tensor(each) else each for key, each in states.items()}


def _with_cache(model: Any, tokens: torch.Tensor, cache: Any) -> Any:
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return model(tokens, **{name: cache}, use_cache=True)[0]


def _model(dtype: torch.dtype) -> Any:
    settings = json.loads(CONFIG)
    if REMOTE_CODE:
        config = transformers.AutoConfig.from_pretrained(REMOTE_CODE, trust_remote_code=True)
        maps = [each for each in settings.get("auto_map", ()) if each.startswith("AutoModelFor")]
        maker = getattr(transformers, next(iter(maps), "AutoModel"))
        return maker.from_config(config, dtype=dtype, trust_remote_code=True)
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    _set_dtype(config, dtype)
    for name in config.architectures or ():
        if hasattr(transformers, name):
            before = torch.get_default_dtype()
            torch.set_default_dtype(dtype)
            try:
                return getattr(transformers, name)(config)
            finally:
                torch.set_default_dtype(before)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    maker = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    return maker.from_config(config, dtype=dtype, trust_remote_code=False)


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    """Sets it for each part of a composite model too, which would keep its saved one."""
    config.dtype = dtype
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        _set_dtype(part, dtype)


def _pairs_text_with_images(model: Any) -> bool:
    """Returns whether it needs both, as CLIP does. A model that generates runs on text alone."""
    takes_both = model.main_input_name == "input_ids" and hasattr(model.config, "vision_config")
    return takes_both and not model.can_generate()


def _pixels(config: Any, batch: int, dtype: torch.dtype) -> torch.Tensor:
    vision = getattr(config, "vision_config", getattr(config, "encoder", config))
    size = getattr(vision, "image_size", 224)
    sizes = size if isinstance(size, list | tuple) else [size, size]
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    return torch.randn(batch, *frames, getattr(vision, "num_channels", 3), *sizes, dtype=dtype)


def _first_input(model: Any, batch: int, seq: int, dtype: torch.dtype) -> torch.Tensor:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        text = config.get_text_config()
        tokens = torch.randint(text.vocab_size, [batch, seq])
        end = getattr(text, "eos_token_id", None)
        if (
            "SequenceClassification" in type(model).__name__
            and config.is_encoder_decoder
            and isinstance(end, int)
        ):
            tokens = tokens.masked_fill(tokens == end, end + 1)  # it reads each row's one end token
            tokens[:, -1] = end
        return tokens
    if name == "pixel_values":
        return _pixels(config, batch, dtype)
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions, dtype=dtype)
    raise ValueError(f"no {name} can be made up for this model. Give it to harness.rank() instead")


def _for_decoding(model: Any, batch: int, seq: int) -> tuple[torch.Tensor, list[dict[str, Any]]]:
    """The new tokens, and the attributes of each layer of the cache."""
    if not model.can_generate() or model.config.is_encoder_decoder or seq < 2:
        raise ValueError("task.phase=decode takes a decoder-only model, and a seq of 2 or more")
    tokens = torch.randint(model.config.get_text_config().vocab_size, [batch, 1])
    cache = transformers.DynamicCache(config=model.config)
    _with_cache(model, tokens, cache)
    if not any(torch.is_tensor(each) for layer in cache.layers for each in vars(layer).values()):
        raise ValueError("the model keeps no KV cache that task.phase=decode could fill")
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None and seq > 2:
            more = [each.expand(-1, -1, seq - 2, -1) for each in (layer.keys, layer.values)]
            layer.update(*map(torch.randn_like, more))
    return tokens, [dict(vars(layer)) for layer in cache.layers]
