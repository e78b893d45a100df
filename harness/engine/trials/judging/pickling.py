"""Pickles a call's inputs for the candidate. Tensors go by reference, a model by its position."""

import io
import pickle
from typing import Any

import torch
from torch.nn import Module

from harness.engine.trials.judging.shared_tensors import Shared, SharedTensors


def pickle_inputs(value: Any, shared_tensors: SharedTensors, models: list[Module]) -> bytes:
    class Packer(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if isinstance(part, torch.Tensor):
                return shared_tensors.offer(part)
            return models.index(part) if isinstance(part, Module) else None

    pickled = io.BytesIO()
    Packer(pickled).dump(value)
    return pickled.getvalue()


def unpickle_inputs(pickled: bytes, shared_tensors: SharedTensors, models: list[Module]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return shared_tensors.open(key) if isinstance(key, Shared) else models[key]

    return Unpacker(io.BytesIO(pickled)).load()
