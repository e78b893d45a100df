"""Compiles a reference, and watches for torch.compile quietly doing less than it was asked."""

import contextlib
import logging
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from harness.engine.kernels.implementation import Implementation
from harness.system.errors import BadInput, unknown


class NotCompiled(RuntimeError):
    pass


def compiled(name: str, function: Callable[..., Any], mode: str | None = None) -> Implementation:
    def entry(*inputs: Any) -> Any:
        return function(*inputs)

    # Dynamo keeps its cache, and its decision to give up, on the code object. With a code
    # object for each implementation, none can inherit another's.
    code = entry.__code__.replace(co_name=name)
    own = types.FunctionType(code, entry.__globals__, name, closure=entry.__closure__)
    return Implementation(name, torch.compile(own, mode=mode, dynamic=False), compiled=True)


def set_inductor_options(options: dict[str, Any]) -> None:
    """For the rest of this process. Inductor itself takes a value of any type without a word."""
    from torch._inductor import config

    defaults = config.get_config_copy() if options else {}
    for name, value in options.items():
        if name not in defaults:
            raise unknown(f"Inductor option in torch {torch.__version__}:", name, defaults)
        if isinstance(defaults[name], int | float) and not isinstance(value, int | float | None):
            raise BadInput(
                f"env.inductor.{name} takes a value like {defaults[name]}, not {value!r}."
            )
        setattr(config, name, value)


@contextlib.contextmanager
def watch_compile(graph_breaks: list[str], code: list[str]) -> Iterator[None]:
    """Wraps the first call. Collects graph breaks and generated code. Raises if there is none."""
    from torch._dynamo.utils import counters
    from torch._inductor.graph import GraphLowering

    counters.clear()
    _choose_assembler()
    # Tuning logs a traceback for each candidate that does not fit the card, and then goes on.
    logging.getLogger("torch._inductor.select_algorithm").setLevel(logging.CRITICAL)
    with (
        _dynamo_settings(suppress_errors=False, fail_on_recompile_limit_hit=True),
        mock.patch.object(GraphLowering, "save_output_code", code.append, create=True),
        mock.patch.object(GraphLowering, "codegen", _counting_bytes(GraphLowering.codegen)),
    ):
        yield
    graph_breaks += [str(why).strip().partition("\n")[0] for why in counters["graph_break"]]
    if not counters["stats"]["unique_graphs"]:
        cause = f" ({graph_breaks[0]})" if graph_breaks else ""
        raise NotCompiled(f"torch.compile captured no graph and fell back to eager{cause}")


def _choose_assembler() -> None:
    """Torch 2.11 switches to its own ptxas only once Triton's keys hold the other's version.

    This process would then miss all that the compile pool has built, and build it again in turn.
    """
    from torch._inductor.runtime import compile_tasks

    getattr(compile_tasks, "_set_triton_ptxas_path", lambda: None)()


def compiled_bytes() -> int:
    """A running total, over the graphs compiled under `watch_compile` or loaded from a cache."""
    from torch._inductor import metrics

    return int(metrics.num_bytes_accessed)


def _counting_bytes(codegen: Callable[..., Any]) -> Callable[..., Any]:
    def counting(graph: Any, *arguments: Any, **options: Any) -> Any:
        from torch._inductor import metrics

        code = codegen(graph, *arguments, **options)
        # Tuning compiles graphs of its own, which have names. Inductor caches this counter.
        with contextlib.suppress(Exception):
            if graph.name is None:
                nodes = graph.scheduler.nodes
                metrics.num_bytes_accessed += sum(n.get_read_write_buffers_sizes() for n in nodes)
        return code

    return counting


def keep_saved_tensors() -> None:
    """A compiled backward pass would overwrite them, and could then run only once."""
    from torch._functorch import config

    config.donated_buffer = False


@contextlib.contextmanager
def forbid_recompiles() -> Iterator[None]:
    """Wraps later calls. A function that recompiles on each would soon run eagerly."""
    with _dynamo_settings(error_on_recompile=True):
        yield


def _dynamo_settings(**settings: bool) -> contextlib.AbstractContextManager[Any]:
    """Leaves out those that an older torch lacks."""
    config: Any = torch._dynamo.config
    known = {name: value for name, value in settings.items() if hasattr(config, name)}
    return typing.cast(contextlib.AbstractContextManager[Any], config.patch(known))
