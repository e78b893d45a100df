"""Packs a call's inputs for the stage. Tensors go by reference, and a model by its position."""

import io
import pickle
from typing import Any

import torch
from torch.nn import Module

from harness.engine.trials.judging.shared_tensors import Exchange, Shared


def pack(value: Any, exchange: Exchange, models: list[Module]) -> bytes:
    class Packer(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if isinstance(part, torch.Tensor):
                return exchange.offer(part)
            return models.index(part) if isinstance(part, Module) else None

    parcel = io.BytesIO()
    Packer(parcel).dump(value)
    return parcel.getvalue()


def unpack(parcel: bytes, exchange: Exchange, models: list[Module]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return exchange.open(key) if isinstance(key, Shared) else models[key]

    return Unpacker(io.BytesIO(parcel)).load()
