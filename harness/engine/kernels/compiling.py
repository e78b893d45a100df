"""Compiles a reference, and watches for torch.compile quietly doing less than it was asked."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from harness.engine import internals
from harness.engine.internals import Context, Missing
from harness.engine.kernels.implementation import Implementation

Warn = Callable[[str], None]
_NO_TRAFFIC = "the memory traffic of compiled incumbents is not known"


class NotCompiled(RuntimeError):
    pass


def compiled(
    name: str,
    function: Callable[..., Any],
    mode: str | None = None,
    asked: dict[str, Any] | None = None,
) -> Implementation:
    """`asked` are the user's options for Inductor, which a mode would otherwise overrule."""
    own = with_own_code(name, function)
    if mode and asked:
        options = {k: v for k, v in internals.mode_options(mode).items() if k not in asked}
        call = torch.compile(own, options=options, dynamic=False)
    else:
        call = torch.compile(own, mode=mode, dynamic=False)
    return Implementation(name, call, compiled=True)


def with_own_code(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls the given one, and has a code object of its own.

    Dynamo keeps its cache, and its decision to give up, on the code object. So none of these can
    inherit another's.
    """

    def entry(*inputs: Any, **options: Any) -> Any:
        return function(*inputs, **options)

    code = entry.__code__.replace(co_name=name)
    return types.FunctionType(code, entry.__globals__, name, closure=entry.__closure__)


class CompileWatch:
    """What torch's private names tell of one compile. `warn` hears of any that is missing."""

    def __init__(self, warn: Warn, asked: dict[str, Any]) -> None:
        self._warn, self._asked = warn, asked
        self._overruled: dict[str, Any] = {}
        self._graphs: int | None = None
        self.graph_breaks: tuple[str, ...] = ()
        self._sees_code = False
        self.code: list[str] = []
        self.moved_bytes: int | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps the first call. Raises NotCompiled if that ran eagerly."""
        internals.choose_assembler()
        watches: dict[str, Callable[[], Context]] = {
            "a failed compile could go unnoticed": internals.raising_compile_errors,
            "graph breaks go unnoticed": lambda: internals.counting_graphs(self._on_graphs),
            "the generated code is not kept": self._collecting_code,
            _NO_TRAFFIC: lambda: internals.counting_bytes(self._on_bytes),
        }
        with internals.quiet_tuning(), contextlib.ExitStack() as stack:
            for loss, watch in watches.items():
                stack.enter_context(if_present(watch, loss, self._warn))
            yield
        # After a break, a graph may have nothing in it to compile.
        if (self._graphs == 0 or (self.graph_breaks and self._sees_code)) and not self.code:
            cause = f" ({self.graph_breaks[0]})" if self.graph_breaks else ""
            raise NotCompiled(f"torch.compile captured no graph and fell back to eager{cause}")
        for name, value in self._overruled.items():
            raise NotCompiled(
                f"env.inductor.{name} is {self._asked[name]}, but it was compiled with {value}"
            )

    @contextlib.contextmanager
    def _collecting_code(self) -> Iterator[None]:
        with internals.collecting_code(self._on_code):
            self._sees_code = True
            yield

    def _on_code(self, code: str) -> None:
        self.code.append(code)
        seen = {name: internals.inductor_option(name) for name in self._asked}
        self._overruled |= {name: each for name, each in seen.items() if each != self._asked[name]}

    def _on_graphs(self, graphs: int, breaks: list[str]) -> None:
        self._graphs = graphs
        self.graph_breaks = tuple(why.strip().partition("\n")[0] for why in breaks)

    def _on_bytes(self, moved: int | Missing) -> None:
        if isinstance(moved, Missing):
            self._warn(f"{moved}, so {_NO_TRAFFIC}.")
        else:
            self.moved_bytes = moved


def without_recompiles(warn: Warn) -> Context:
    """Wraps later calls. A function that recompiles on each would soon run eagerly."""
    return if_present(internals.forbidding_recompiles, "a recompile could go unnoticed", warn)


@contextlib.contextmanager
def if_present(context: Callable[[], Context], loss: str, warn: Warn) -> Iterator[None]:
    """Enters the context, or says what is lost without it."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(context())
        except Missing as missing:
            warn(f"{missing}, so {loss}.")
        yield
