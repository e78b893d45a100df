"""Times each implementation of an extracted task, as `timer=trace` does, with torch alone."""

from collections.abc import Callable
from typing import Any

import torch

from harness.engine.kernels.cudnn_search import searching
from harness.engine.standalone.given import (
    _ALLOW_TF32,
    _DEVICE,
    _INDUCTOR,
    _LOGGED_US,
    _REST_S,
    _REWRITTEN,
    _SEED,
    _TORCH_DTYPE,
    DTYPE,
    MEASURED,
    SHAPE,
)


def _rewritten(source: str, is_compiled: bool) -> Callable[..., Any]:
    """Builds the task with torch's best calls, as a function of the reference's inputs."""
    from torch.utils._pytree import tree_leaves

    names: dict[str, Any] = {}
    exec(source, names)
    run = names["prepare"](torch.device(_DEVICE))
    torch.compiler.reset()
    run = torch.compile(run, options=_INDUCTOR, dynamic=False) if is_compiled else run

    def call(*inputs: Any) -> Any:
        leaves = tree_leaves(inputs)
        tensors = list(filter(torch.is_tensor, leaves))
        for model in (each for each in leaves if isinstance(each, torch.nn.Module)):
            plain = [each for part in model.modules() for each in vars(part).values()]
            tensors += [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, plain)]
        return run(*tensors)

    return searching(call) if _DEVICE == "cuda" else call


def _prepared(name: str) -> tuple[Callable[..., Any], Any]:
    """Returns the implementation of that name, and the context in which it is called."""
    import contextlib

    from torch._inductor import list_mode_options
    from torch.nn.attention import SDPBackend, sdpa_kernel

    task = globals()
    incumbent, _, backend = name.partition(".")
    if name in _REWRITTEN:
        return _rewritten(*_REWRITTEN[name]), contextlib.nullcontext()
    if backend in task.get("_LIBRARY_FORMS", ()):
        return task["_LIBRARY_FORMS"][backend], contextlib.nullcontext()
    if backend:
        chosen = "MATH" if backend == "math" else f"{backend.upper()}_ATTENTION"
        return task["library"], sdpa_kernel(getattr(SDPBackend, chosen))
    if incumbent in ("eager", "library"):
        return task["reference" if incumbent == "eager" else "library"], contextlib.nullcontext()
    torch.compiler.reset()
    modes = {"max_autotune": "max-autotune-no-cudagraphs", "max_autotune_graphs": "max-autotune"}
    options = dict(list_mode_options(modes.get(name, "default")))
    compiled = torch.compile(task["reference"], options=options | _INDUCTOR, dynamic=False)
    narrow = torch.float16 if DTYPE == "fp16" else torch.bfloat16
    return compiled, torch.autocast(_DEVICE, narrow, enabled=name == "autocast")


def _forward_pass(function: Callable[..., Any], *inputs: Any) -> Callable[[], Any]:
    return lambda: function(*inputs)


def _time_us(call: Callable[[], Any], samples: int = 21) -> float:
    """Returns a call's median time on a cold cache. On a GPU, from its first kernel to its last."""
    import statistics
    import time

    flush, times, traces = torch.ones(2**26, device=_DEVICE), [], []
    call()
    for _ in range(samples):
        flush.sum()
        if _DEVICE == "cpu":
            started = time.perf_counter()
            call()
            times.append(1e6 * (time.perf_counter() - started))
            continue
        torch.cuda.synchronize()
        time.sleep(_REST_S)  # so that the power cap does not lower the clock
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            torch.cuda._sleep(10_000_000)  # the GPU waits while the call is queued
            call()
            torch.cuda.synchronize()
        on_gpu = [each for each in profile.events() if each.device_type.name == "CUDA"]
        traces.append(sorted((each.time_range.start, each.time_range.end) for each in on_gpu))
    # The profiler loses a record now and then. The first of a whole trace is the wait.
    most = max(map(len, traces), default=0)
    for spans in (each[1:] for each in traces if len(each) == most > 1):
        times.append(max(end for _, end in spans) - spans[0][0])
    if not times:
        raise SystemExit("torch's profiler recorded no kernel of the call.")
    return statistics.median(times)


def _print_times(timed_pass: Callable[..., Callable[[], Any]]) -> None:
    """Prints each implementation's time beside the logged one."""
    device, dtype = torch.device(_DEVICE), getattr(torch, _TORCH_DTYPE)
    if _ALLOW_TF32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = _ALLOW_TF32
    torch.set_grad_enabled(False)
    print(f"{MEASURED['task']}: torch {torch.__version__} now, {MEASURED['torch']} in the run")
    for name, logged_us in _LOGGED_US.items():
        torch.manual_seed(_SEED)
        with device:
            made = globals()["make_inputs"](**SHAPE, dtype=dtype, device=device)
        inputs = made if isinstance(made, tuple | list) else [made]
        function, context = _prepared(name)
        with context:
            now_us = _time_us(timed_pass(function, *inputs))
        print(f"{name:<20}{now_us:12,.1f} us now{logged_us:12,.1f} us in the run")
