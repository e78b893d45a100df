"""Runs a task's code on our choice of device, whichever one it names."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

_GENERATOR = torch.Generator


class _Redirect(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Nothing may be allocated while work is counted, not even on the CPU.
        self._foreign = ("cuda", "cpu") if device.type == "meta" else ("cuda",)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0].to(self._device)
        if func is torch.Tensor.to:
            args = tuple(map(self._placed, args))
        if "device" in kwargs:
            kwargs["device"] = self._placed(kwargs["device"])
        if self._device.type == "meta":
            if func is torch.Tensor.data_ptr:
                raise NotImplementedError("a meta tensor has no address to give a kernel")
            kwargs.pop("generator", None)
        return func(*args, **kwargs)

    def _placed(self, value: Any) -> Any:
        named = isinstance(value, str | torch.device) and str(value).startswith(self._foreign)
        return self._device if named else value


class _OnTheCpu(type):
    def __call__(cls, device: Any = None) -> torch.Generator:
        return _GENERATOR()

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _GENERATOR)


def _do_nothing(device: Any = None) -> None:
    pass


@contextlib.contextmanager
def placed_on(device: torch.device) -> Iterator[None]:
    """Sends tensors that are meant for a GPU to this device, and makes it the default device."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(device)
        if device.type != "cuda":
            stack.enter_context(_Redirect(device))
            stack.enter_context(mock.patch("torch.Generator", _OnTheCpu("Generator", (), {})))
            stack.enter_context(mock.patch("torch.cuda.synchronize", _do_nothing))
        yield
