"""A model of timm's, with random weights, on images of the size that it was made for."""

from typing import Any

import timm
import torch

MODEL, PHASE = "", ""
DTYPES = ("bf16", "fp16", "fp32")


def make_inputs(batch: int, *, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    model = timm.create_model(MODEL, pretrained=False).to(dtype)
    model.train(PHASE == "train").requires_grad_(PHASE == "train")
    images = torch.randn(batch, *model.pretrained_cfg["input_size"], dtype=dtype)
    if PHASE == "train":
        return model, images, torch.randint(model.num_classes or model.num_features, [batch])
    return model, images


def reference(model: Any, images: torch.Tensor, labels: Any = None) -> Any:
    if PHASE != "train":
        return model(images)
    loss = torch.nn.functional.cross_entropy(model(images).float(), labels)
    gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return loss.detach(), *(each for each in gradients if each is not None)
