"""Builds a model that is too large for the device, with earlier weights in its later layers."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterator

from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook


class Budget:
    def __init__(self, most_bytes: float) -> None:
        self._left_bytes = most_bytes
        self._earlier: dict[object, deque[Parameter]] = defaultdict(deque)
        self._known: set[int] = set()
        self.is_exceeded = False

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with register_module_parameter_registration_hook(self._on_parameter):  # type: ignore[arg-type]
            yield
        self._earlier.clear()

    def _on_parameter(self, module: Module, name: str, new: Parameter) -> Parameter:
        """Those of one form take turns, so that neighbours still have weights of their own."""
        if id(new) in self._known:  # the model ties it
            return new
        earlier = self._earlier[type(module), name, new.shape, new.dtype]
        if new.nbytes > self._left_bytes and earlier:
            self.is_exceeded = True
            earlier.rotate(-1)
            return earlier[-1]
        self._left_bytes -= new.nbytes
        self._known.add(id(new))
        earlier.append(new)
        return new
