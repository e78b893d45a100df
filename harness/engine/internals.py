"""Every use of a private name of torch's. Any release may rename one.

The containers, the dispatch mode and the tensor attributes at the top have no substitute. Each name
below them serves one detail of a run, and is looked up when it is needed. If it is gone, `Missing`
is raised before anything has been changed, and the caller goes on without that detail.
"""

import contextlib
import functools
import gc
import logging
import pkgutil
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_structure as tree_structure
from torch.utils._pytree import tree_unflatten as tree_unflatten

from harness.system.errors import BadInput, unknown

# Worth importing ahead of a fork: for every job, and for those that compile.
IMPORTED_BY_JOBS = ("torch._dynamo",)
IMPORTED_BY_COMPILES = (
    "sympy.tensor.tensor",
    "torch._dynamo.backends.inductor",
    "torch._dynamo.repro.after_dynamo",
    "torch._inductor.compile_fx",
    "torch._inductor.runtime.triton_heuristics",
    "torch._inductor.codegen.triton",
    "torch.distributed.tensor.experimental",
    "torch.export._trace",
)
# These hash torch's and Triton's own files, once in a process.
CACHE_KEYS = ("torch._inductor.codecache:torch_key", "triton.runtime.cache:triton_key")
# The functions that stand in a captured graph for `torch.no_grad` and `torch.autocast`.
SETS_GRADIENTS = "_set_grad_enabled"
ENTERS_AUTOCAST, LEAVES_AUTOCAST = "_enter_autocast", "_exit_autocast"
_TRITON_KERNELS = (
    ("triton.compiler.compiler", "CompiledKernel"),
    ("torch._inductor.runtime.static_triton_launcher", "StaticallyLaunchedCudaKernel"),
    ("torch._inductor.runtime.static_cuda_launcher", "StaticallyLaunchedCudaKernel"),
)
# These time kernels to choose among them. The two in the middle make a whole choice one turn.
_TUNERS = (
    "torch._inductor.runtime.benchmarking:benchmarker.benchmark_gpu",
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner.benchmark_all_configs",
    "torch._inductor.select_algorithm:AlgorithmSelectorCache.benchmark_in_current_process",
    "triton.runtime.autotuner:Autotuner._bench",
)
_BUILDS_FOR_INDUCTOR = (
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner._precompile_config"
)
_BUILDS_FOR_TRITON = "triton.runtime.jit:JITFunction._do_compile"
SPIN = "_sleep"  # of torch.cuda
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

Context = contextlib.AbstractContextManager[Any]


def storage_id(tensor: torch.Tensor) -> int:
    """Returns a number for the tensor's storage. Unlike an address, it tells meta tensors apart."""
    return int(tensor.untyped_storage()._cdata)


def reserving_id(tensor: torch.Tensor) -> object:
    """Returns an object that keeps any other storage from getting the tensor's `storage_id`.

    It does not hold the tensor's memory.
    """
    return StorageWeakRef(tensor.untyped_storage())


def autograd_number() -> tuple[int, bool]:
    """Returns an autograd node's sequence number, and whether a backward pass is running.

    The node is the running one in a backward pass, and otherwise the newest.
    """
    if node := torch._C._current_autograd_node():
        return node._sequence_nr(), True
    return torch.autograd._get_sequence_nr() - 1, False  # type: ignore[attr-defined]


def fused_attention(
    *operands: torch.Tensor, mask: torch.Tensor | None, is_causal: bool
) -> torch.Tensor:
    """Stands for attention on meta tensors as one operator, with one for its gradient."""
    if mask is not None and mask.requires_grad:  # only this one gives a learned bias its gradient
        query, key, _ = operands
        bias = mask.expand(*query.shape[:3], key.shape[2])
        operator = torch.ops.aten._scaled_dot_product_efficient_attention
        results = operator(*operands, bias, True, is_causal=is_causal)
    else:
        operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        results = operator(*operands, is_causal=is_causal, attn_mask=mask)
    output: torch.Tensor = results[0]
    return output


def arguments_of(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Returns the arguments that the operator was given, by their names in its schema."""
    names = (each.name for each in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def arguments_with_defaults(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Returns all the operator's arguments by name. A function with no schema has them numbered."""
    if not hasattr(operator, "_schema"):
        return {f"argument {at + 1}": each for at, each in enumerate(args)} | dict(kwargs)
    defaults = {each.name: each.default_value for each in operator._schema.arguments}
    return defaults | arguments_of(operator, args, kwargs)


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Turns autograd and its tracking of views on again within an operator, with gradients.

    A compiled graph's first call runs its operators under a dispatch mode, which is below both.
    """
    views = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
    with views, torch.inference_mode(False):
        yield


def fake_tensors() -> Context:
    """Makes new tensors fake: they have a device and sizes, but no memory."""
    mode: Context = FakeTensorMode(allow_non_fake_inputs=True)
    return mode


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or is_fake(tensor))


def value_now(number: Any) -> Any:
    """Returns what a symbolic number is in the call being compiled, or None if it needs data."""
    return number if isinstance(number, int | float) else number.node.hint


def calls_subgraph(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_of_torch(target: Any) -> bool:
    """Returns whether a node calls a method, an operator of Python's or a built-in of torch's."""
    return isinstance(target, str | types.BuiltinFunctionType)


def is_checkpoint(target: Any) -> bool:
    return calls_subgraph(target) and target.name() == "tag_activation_checkpoint"


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the tensor itself or, if it is sparse, its values and its indices."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._values(), tensor._indices()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return [tensor]


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def written_arguments(operator: Any) -> list[str]:
    """Returns the names of the arguments that an operator declares it writes to."""
    every = operator._schema.arguments if operator._schema.is_mutable else ()
    return [each.name for each in every if each.alias_info and each.alias_info.is_write]


class Parameter(NamedTuple):
    """One of an operator's parameters."""

    name: str
    kind: str  # such as Tensor, ScalarType or List[int]
    is_optional: bool
    is_keyword: bool
    is_out: bool
    has_default: bool
    default: Any


@functools.cache
def parameters_of(operator: Any) -> list[Parameter]:
    def described(each: Any) -> Parameter:
        kind = re.sub(r"^Optional\[(.*)\]$", r"\1", str(each.real_type))
        flags = kind != str(each.real_type), each.kwarg_only, each.is_out, each.has_default_value()
        return Parameter(each.name, kind, *flags, each.default_value)

    return list(map(described, operator._schema.arguments))


def is_dispatched(operator: Any) -> bool:
    """Returns whether it is an operator on tensors, and not one of TorchScript's own."""
    return torch._C._dispatch_has_kernel(operator.name())


@functools.cache
def is_composite(operator: Any) -> bool:
    """Returns whether an operator has no kernel of its own, and only calls others."""
    if not is_dispatched(operator):
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    own = ("CPU", "CUDA", "CompositeExplicitAutograd")
    return has(_COMPOSITE) and not any(has(getattr(torch._C.DispatchKey, key)) for key in own)


def decomposed(operator: Any, args: Any, kwargs: Any) -> Any:
    """Runs a composite operator as the calls that it consists of."""
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def group_size(group: Any) -> int:
    """Returns the number of devices in a collective's process group, or in the one of this name."""
    if isinstance(group, str):
        group = _find("torch.distributed.distributed_c10d:_resolve_process_group")(group)
    elif isinstance(group, torch.ScriptObject):
        group = _find("torch.distributed:ProcessGroup").unbox(group)
    return int(group.size())


def change_weights(module: torch.nn.Module, change: Callable[[torch.Tensor], Any]) -> Any:
    return module._apply(change)


def without_function_modes() -> Context:
    context: Context = torch._C.DisableTorchFunction()
    return context


class Missing(RuntimeError):
    pass


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise Missing(f"torch {torch.__version__} has no {name.replace(':', '.')}") from error


def scaled_mm(*arguments: Any, **options: Any) -> Any:
    return _find("torch:_scaled_mm")(*arguments, **options)


def int_mm(*arguments: Any) -> Any:
    return _find("torch:_int_mm")(*arguments)


def spin_function() -> Callable[[int], None]:
    """Returns a function that keeps the GPU busy for a given number of cycles."""
    spin: Callable[[int], None] = _find(f"torch.cuda:{SPIN}")
    return spin


def storage_at(address: int, device: torch.device, size: int) -> Any:
    return _find("torch._C:_construct_storage_from_data_pointer")(address, device, size)


def configure_allocator(settings: str) -> None:
    _find("torch.cuda.memory:_set_allocator_settings")(settings)


def demangled(name: str) -> str:
    """Returns a C++ name as the profiler gives it."""
    return str(_find("torch._C:_demangle")(name))


def loaded_triton_kernels() -> list[Any]:
    """Returns the kernels that Triton or Inductor's own launcher has loaded, and still holds."""
    kinds = tuple(
        kind
        for module, name in _TRITON_KERNELS
        if (kind := getattr(sys.modules.get(module), name, None))
    )
    holders = gc.get_referrers(*kinds) if kinds else []
    return [e for e in holders if type(e) in kinds and vars(e).get("n_regs") is not None]


def dispatch_modes() -> int:
    """Returns the number of active dispatch modes."""
    return int(_find("torch._C:_len_torch_dispatch_stack")())


def require_inductor_options(options: dict[str, Any]) -> None:
    """Raises BadInput for an option that Inductor lacks, or for a value of the wrong type.

    Inductor itself takes a value of any type without a word.
    """
    try:
        # Its own copy of the config leaves out aliases.
        known = list(_find("torch._inductor.config:_config")) if options else []
    except Missing as error:
        raise BadInput(f"env.inductor cannot be applied: {error}.") from error
    for name, value in options.items():
        if name not in known:
            raise unknown(f"Inductor option in torch {torch.__version__}:", name, known)
        default = inductor_option(name)
        if isinstance(default, int | float) and not isinstance(value, int | float | None):
            raise BadInput(f"env.inductor.{name} takes a value like {default}, not {value!r}.")


def inductor_option(name: str) -> Any:
    """Returns the value that this option of Inductor's has at this moment."""
    return _find(f"torch._inductor.config:{name}")


def mode_options(mode: str) -> dict[str, Any]:
    return dict(_find("torch._inductor:list_mode_options")(mode))


def inductor_options(options: dict[str, Any]) -> Context:
    return _configured("_inductor", options) if options else contextlib.nullcontext()


def keeping_saved_tensors() -> Context:
    """Stops a compiled backward pass from overwriting its saved tensors, so it can run again."""
    return _configured("_functorch", {"donated_buffer": False})


def raising_compile_errors() -> Context:
    return _configured("_dynamo", {"suppress_errors": False, "fail_on_recompile_limit_hit": True})


def serving_a_model() -> Context:
    """Sets Dynamo up for a model that is called in any way, and changed between calls."""
    return _serving()()


@functools.cache
def _serving() -> Callable[[], Context]:
    settings = {
        "skip_nnmodule_hook_guards": False,  # or a hook that is added later is ignored
        "specialize_float": True,  # or an epsilon may become a symbol, and match nothing
        # Or a checkpointed block that sets any Python state runs eagerly, with no kernel.
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
        "recompile_limit": 64,  # generate() alone can use up the usual eight
        "suppress_errors": True,  # what cannot be compiled runs as it did, and torch logs why
    }
    _configured("_dynamo", settings)  # raises Missing
    return functools.partial(_find("torch._dynamo.config:patch"), settings)


def inductor(module: Any, inputs: Any, options: dict[str, Any]) -> Callable[..., Any]:
    """Compiles a captured graph as torch.compile's own backend does."""
    compile_fx = _find("torch._inductor.compile_fx:compile_fx")
    compiled: Callable[..., Any] = compile_fx(module, inputs, config_patches=options)
    return compiled


def forbidding_recompiles() -> Context:
    return _configured("_dynamo", {"error_on_recompile": True})


def _configured(package: str, settings: dict[str, Any]) -> Context:
    for name in settings:
        _find(f"torch.{package}.config:{name}")
    patch: Context = _find(f"torch.{package}.config:patch")(settings)
    return patch


def quiet_tuning() -> Context:
    """Silences the traceback that autotuning logs for each kernel that does not fit the card."""
    return mock.patch.object(
        logging.getLogger("torch._inductor.select_algorithm"), "disabled", True
    )


@contextlib.contextmanager
def around_tuning(context: Callable[[], Context]) -> Iterator[None]:
    """Enters the context whenever Inductor or Triton times kernels in this process."""
    with contextlib.ExitStack() as stack:
        for patch in [_entering(context, name) for name in _TUNERS]:
            stack.enter_context(patch)
        yield


def tunes_products() -> bool:
    """Says whether products are timed in a way that `around_tuning` does not see."""
    is_tunable = torch.cuda.is_initialized() and _find("torch.cuda.tunable:is_enabled")()
    return bool(is_tunable or inductor_option("autotune_in_subproc"))


@contextlib.contextmanager
def around_compiles(context: Callable[[bool], Context]) -> Iterator[None]:
    """Enters the context while torch or Triton compiles.

    It is told whether the process surely waits for that. Inductor also builds in other threads.
    """
    handler, entered = _find("torch._dynamo:callback_handler"), contextlib.ExitStack()
    recording = _find("torch._dynamo.callback:CallbackTrigger.CUDAGRAPH_RECORDING")

    def start(event: Any) -> None:
        if event.callback_trigger != recording:
            entered.enter_context(context(True))

    def end(event: Any) -> None:
        entered.close()

    with (
        _entering(lambda: context(False), _BUILDS_FOR_INDUCTOR),
        _entering(lambda: context(True), _BUILDS_FOR_TRITON),
        mock.patch.object(handler, "start_callbacks", [*handler.start_callbacks, start]),
        mock.patch.object(handler, "end_callbacks", [*handler.end_callbacks, end]),
    ):
        yield


def _entering(context: Callable[[], Context], name: str) -> Context:
    """Returns a patch under which the method of that name runs within the context."""
    _find(name)
    owner_name, _, method = name.rpartition(".")
    owner = _find(owner_name)
    is_function = isinstance(function := getattr(owner, method), types.FunctionType)

    @functools.wraps(function)
    def within(*arguments: Any, **options: Any) -> Any:
        with context():
            return function(*arguments, **options)

    # A method that is bound already must not be bound again.
    is_bound = isinstance(owner, type) and not is_function
    return mock.patch.object(owner, method, staticmethod(within) if is_bound else within)


def choose_assembler() -> None:
    """Makes torch choose its ptxas now, before Triton puts a version of it into its cache keys.

    Torch 2.11 switches to its own ptxas only once those keys hold the other's version. This process
    would then miss all that the compile pool has built, and build it again in turn. Other versions
    have no such switch.
    """
    with contextlib.suppress(Missing):
        _find("torch._inductor.runtime.compile_tasks:_set_triton_ptxas_path")()


@contextlib.contextmanager
def counting_graphs(report: Callable[[int, list[str]], None]) -> Iterator[None]:
    """Counts the graphs that are captured, and at the end reports that and each graph break."""
    counters = _find("torch._dynamo.utils:counters")
    counters.clear()
    yield
    report(counters["stats"]["unique_graphs"], [str(why) for why in counters["graph_break"]])


def collecting_code(report: Callable[[str], None]) -> Context:
    _find("torch._inductor.graph:GraphLowering.save_output_code")
    return mock.patch("torch._inductor.graph.GraphLowering.save_output_code", staticmethod(report))


@contextlib.contextmanager
def counting_bytes(report: Callable[[int | Missing], None]) -> Iterator[None]:
    """Reports at the end the bytes that generated kernels read and write, cached ones too."""
    codegen = _find("torch._inductor.graph:GraphLowering.codegen")
    before = _find("torch._inductor.metrics:num_bytes_accessed")
    metrics, missing = _find("torch._inductor.metrics"), list[Missing]()

    def counting(graph: Any, *arguments: Any, **options: Any) -> Any:
        code = codegen(graph, *arguments, **options)
        try:
            # Tuning compiles graphs of its own, which have names. Inductor caches this counter.
            if graph.name is None:
                nodes = graph.scheduler.nodes
                metrics.num_bytes_accessed += sum(n.get_read_write_buffers_sizes() for n in nodes)
        except Exception as error:
            missing.append(Missing(f"Inductor did not give its kernels' sizes ({error})"))
        return code

    with mock.patch("torch._inductor.graph.GraphLowering.codegen", counting):
        yield
    report(missing[0] if missing else int(metrics.num_bytes_accessed - before))
