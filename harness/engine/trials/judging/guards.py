"""Gives each tensor that a kernel allocates a margin, which shows a write past its end."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from harness.engine.checking.poison import poison
from harness.engine.internals import TorchDispatchMode
from harness.engine.tensors import storage_as

_MARGIN_BYTES = 2**16
_MARK = 0xA5
_UNWRITTEN = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_FILLED = ("zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "clone")


class Guards(TorchDispatchMode):
    """Sees what Python and C++ allocate through torch, and poisons what would be left empty."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sizes = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # it would compile again, for this mode
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            with self:
                yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        name = func.name().removeprefix("aten::").partition(".")[0]
        is_new = name in (*_UNWRITTEN, *_FILLED) and "out" not in (kwargs or {})
        if not (is_new and type(made) is torch.Tensor and made.layout == torch.strided):
            return made
        if made.is_meta or not made.numel() or (kwargs or {}).get("pin_memory"):
            return made
        size = made.untyped_storage().nbytes()
        memory = torch.full((size + _MARGIN_BYTES,), _MARK, dtype=torch.uint8, device=made.device)
        guarded = made.new_empty(0).set_(memory.untyped_storage(), 0, made.shape, made.stride())
        self._sizes[guarded.untyped_storage()] = size
        return poison(guarded) if name in _UNWRITTEN else guarded.copy_(made)

    def overrun(self, outputs: list[torch.Tensor]) -> str | None:
        """Says which output was written past, and how far."""
        for index, output in enumerate(outputs):
            if (size := self._sizes.get(output.untyped_storage())) is None:
                continue
            changed = (storage_as(output, torch.uint8)[size:] != _MARK).nonzero()
            if len(changed) and output.untyped_storage().nbytes() == size + _MARGIN_BYTES:
                reach = int(changed[-1]) // output.itemsize + 1
                far = "1 element" if reach == 1 else f"{reach:,} elements"
                more = " or more" if reach * output.itemsize == _MARGIN_BYTES else ""
                return f"it writes {far}{more} past the end of output {index}"
        return None
