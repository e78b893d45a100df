"""Records each operator that a reference runs as a Step."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.engine.graph import effects, operators
from harness.engine.graph.evaluating import Unknown, evaluate
from harness.engine.graph.factorisations import FACTORISATIONS
from harness.engine.graph.lines import running_line
from harness.engine.graph.obstacles import Cause, Obstacle
from harness.engine.graph.steps import Buffer, Gradient, Graph, Step, Value, View, views_in
from harness.engine.graph.whole_calls import rule_for
from harness.engine.internals import (
    TorchDispatchMode,
    arguments_of,
    autograd_number,
    decomposed,
    dense_parts,
    has_values,
    is_composite,
    is_mutating,
    reserving_id,
    storage_id,
    tree_leaves,
    tree_map_only,
    without_function_modes,
)
from harness.engine.tensors import Inputs, data_in, dtype_name, models_in, tensors_in, torch_dtype
from harness.engine.tf32 import convolution_uses_tf32, matmul_uses_tf32

_ELEMENTWISE = ("_to_copy", "clone", "copy", "masked_fill", "where")
_FILLS = {"zeros": 0, "zero": 0, "ones": 1, "empty": 0, "empty_strided": 0}
_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_TO_THE_HOST = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
# Random picks of more than this share of a table hit the same rows noticeably often.
_FEW_PICKS = 0.04
# With this many rows for each group of a product, hardly any is left without one.
_ROWS_A_GROUP = 4


# It is shown each step before that runs, with the tensors of its operands.
Watcher = Callable[[Step, list[Tensor]], None]


class GradientOfWholeCall(Exception):
    pass


def record_with_gradients(
    call: Callable[[], Any], inputs: Inputs, has_tf32: bool, watcher: Watcher = lambda *_: None
) -> Graph:
    """Records whole calls as one step each, unless the call goes on to take a gradient."""
    try:
        return record(call, inputs, has_tf32, True, watcher, stops_at_gradients=True)
    except GradientOfWholeCall:
        return record(call, inputs, has_tf32, False, watcher)


def record(
    call: Callable[[], Any],
    inputs: Inputs,
    has_tf32: bool,
    whole_calls: bool = True,
    watcher: Watcher = lambda step, tensors: None,
    stops_at_gradients: bool = False,
    is_skipped: Callable[[], bool] = lambda: False,
) -> Graph:
    """Runs the call, and returns its graph.

    With `whole_calls`, attention and a recurrent layer are one step each. Their gradients cannot be
    followed, and with `stops_at_gradients` a backward pass after one raises GradientOfWholeCall.
    What runs while `is_skipped` gives the graph further inputs and outputs, and no steps.
    """
    recorder = _Recorder(inputs, has_tf32, whole_calls, watcher, stops_at_gradients)

    def on_function(func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs) if is_skipped() else recorder.on_function(func, args, kwargs)

    def on_operator(func: Any, args: Any, kwargs: Any) -> Any:
        return (recorder.skip if is_skipped() else recorder.on_operator)(func, args, kwargs)

    # A reference may call torch.compile itself, as flex_attention does.
    uncompiled = torch.compiler.set_stance("force_eager")
    with uncompiled, _Functions(on_function), _Operators(on_operator):
        answer = call()
    answer, handed_on = recorder.with_views(answer), recorder.handed_on
    _settle(recorder.graph, answer=[answer, handed_on] if handed_on else answer)
    recorder.keep_gradients()
    return recorder.graph


def _settle(part: Graph | Step | View | Buffer, **facts: Any) -> None:
    """Fills in what has become known of a part of the graph, which is frozen for all others."""
    vars(part).update(facts)


class _Recorder:
    def __init__(
        self,
        inputs: Inputs,
        has_tf32: bool,
        whole_calls: bool,
        watcher: Watcher,
        stops_at_gradients: bool,
    ) -> None:
        tensors = tensors_in(inputs)
        devices = [each.device for each in tensors if each.device.type != "cpu"]
        self.graph = Graph(next(iter(devices), torch.device("cpu")))
        self._has_tf32, self._whole_calls = has_tf32, whole_calls
        self._buffers: dict[int, Buffer] = {}
        self._reserved: list[object] = []
        self._paused, self._watcher = False, watcher
        self._stops_at_gradients, self._has_whole_call = stops_at_gradients, False
        self._unseen: set[int] = set()  # the storages that were made within a whole call
        self._skipped: set[int] = set()  # the storages that a skipped operator has written
        self.handed_on: list[View] = []  # the steps' results that a skipped operator has read
        self._forward: dict[int, Step] = {}  # by the number of its autograd node
        self._trained: list[Tensor] = []  # the leaves that `backward()` has reached
        for tensor in tensors:
            self.graph.inputs.append(self._views_of(tensor)[0].value)
        self.graph.lists.extend(
            list(each)
            for each in inputs
            if isinstance(each, list | tuple) and each and all(type(n) is int for n in each)
        )
        # A model's buffers, such as a causal mask, are part of the model and no data.
        fixed = {id(each) for model in models_in(inputs) for each in model.buffers()}
        given = [part for each in tensors if id(each) not in fixed for part in dense_parts(each)]
        for part in given:
            _settle(self._buffers[storage_id(part)], constant=False)

    def _step(self, name: str, func: Any, args: Any, kwargs: Any) -> Step:
        """Begins a step, at the line that is running or at that of its forward step."""
        number, is_backward = autograd_number()
        forward = self._forward.get(number) if is_backward else None
        line = forward.line if forward else running_line(record.__code__)
        args, kwargs = self.with_views((tuple(args), kwargs))
        step = Step(name, func, args, kwargs, line=line, is_backward=is_backward, forward=forward)
        if not is_backward:
            self._forward.setdefault(number, step)
        return step

    def _obstruct(self, cause: Cause) -> None:
        if all(each.cause is not cause for each in self.graph.obstacles):
            self.graph.obstacles.append(Obstacle(cause, running_line(record.__code__)))

    def keep_gradients(self) -> None:
        """Notes those that `backward()` has left in `.grad`, which are results like any other."""
        given = [each for each in self.graph.tensors.values() if each.is_leaf]
        given = list({id(each): each for each in (*given, *self._trained)}.values())
        for gradient in (each.grad for each in given if each.grad is not None):
            if gradient.layout == torch.strided and storage_id(gradient) in self._buffers:
                view = self.with_views(gradient)
                self.graph.left_in_grad.extend([] if view.buffer.is_input else [view])

    def with_views(self, tree: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: self._views_of(tensor)[0], tree)

    def _views_of(self, tensor: Tensor, maker: Step | None = None) -> list[View]:
        """Returns its view or, for a sparse tensor, those of its values and its indices."""
        if tensor.layout != torch.strided:
            self._obstruct(Cause.SPARSE)
        return [self._view_of(part, maker) for part in dense_parts(tensor)]

    def _view_of(self, tensor: Tensor, maker: Step | None) -> View:
        """Returns its view. A tensor that no step has made is an input, or held from elsewhere."""
        graph, key = self.graph, storage_id(tensor)
        if key not in self._buffers:
            size = tensor.untyped_storage().nbytes()
            constant = key not in self._skipped
            self._buffers[key] = Buffer(size, True, _precision(tensor.dtype), constant)
            self._reserved.append(reserving_id(tensor))
        buffer, lazily = self._buffers[key], (tensor.is_conj(), tensor.is_neg())
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        value = Value(buffer, tensor.dtype, *layout, lazily)
        if value not in graph.makers and value not in graph.tensors:
            if maker:
                graph.makers[value] = maker
            elif buffer.is_input:
                if key in self._unseen and buffer.constant:
                    self._obstruct(Cause.LIBRARY_GRADIENT)
                graph.tensors[value] = tensor
                graph.bases[buffer].append(value)
            else:
                self._obstruct(Cause.FOREIGN_TENSOR)
        return View(value, buffer.writer, buffer.constant)

    def on_function(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in _BACKWARD_PASSES and self._stops_at_gradients and self._has_whole_call:
            raise GradientOfWholeCall
        if func is torch.autograd.grad:
            return self._gradient(*args, **kwargs)
        if func in _BACKWARD_PASSES:
            self._trained += _leaves_behind(data_in(args[0]))
        if func in _TO_THE_HOST:
            self.graph.host_reads.append(self.with_views(args[0]))
        elif func is Tensor.data_ptr:
            self._obstruct(Cause.OWN_KERNEL)
        elif (
            func is torch.nn.functional.one_hot
            and args
            and (classes := _classes_of(*args, **kwargs)) > 0
        ):
            # As on meta tensors. On others, torch checks the indices in Python and then scatters.
            return (args[0][..., None] == torch.arange(classes, device=args[0].device)).long()
        rule = rule_for(func) if self._whole_calls else None
        if rule is None:
            return func(*args, **kwargs)
        if func is torch.nn.functional.scaled_dot_product_attention:
            args, kwargs = _autocast((args, kwargs))
        call = rule(func, *args, **kwargs)
        self._paused = self._has_whole_call = True
        try:
            step = self._step(call.name, call.func, call.args, call.kwargs)
            step.reads.extend(step.operands)
            flops = {"matrix_flops": call.matrix_flops, "vector_flops": call.vector_flops}
            _settle(step, serial=call.serial, **flops)
            self._watcher(step, data_in((call.args, call.kwargs)))
            result = call.run()
            self._finish(step, result, tensors_in(result), step.reads[:2])
        finally:
            self._paused = False
        return result

    def _gradient(
        self, outputs: Any, inputs: Any, grad_outputs: Any = None, *rest: Any, **options: Any
    ) -> Any:
        _settle(self.graph, forward_steps=len(self.graph.steps))
        heads, leaves = self.with_views((data_in(outputs), data_in(inputs)))
        given = [None] * len(heads) if grad_outputs is None else tree_leaves(grad_outputs)
        results = torch.autograd.grad(outputs, inputs, grad_outputs, *rest, **options)
        gradient = Gradient(heads, leaves, *self.with_views((given, tree_leaves(results))))
        self.graph.gradients.append(gradient)
        return results

    def on_operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._paused:
            result = func(*args, **kwargs)
            self._unseen |= {storage_id(each) for each in tensors_in(result)}
            return result
        name = func.overloadpacket.__name__.rstrip("_")
        step = self._step(name, func, args, kwargs)
        tensors = tensors_in([args, {key: v for key, v in kwargs.items() if key != "out"}])
        held = {storage_id(part) for each in tensors for part in dense_parts(each)}
        step.reads.extend(view for view in step.operands if view is not step.kwargs.get("out"))
        for tensor in (each for each in tensors if each.layout != torch.strided):
            step.reads.extend(self._views_of(tensor)[1:])
        self._watcher(step, data_in((tuple(args), kwargs)))
        result = operators.run(name, func, self._with_values(step, args), kwargs)
        results = tensors_in(result)
        written = effects.written_by(func, args, kwargs)
        if not results:
            if torch.Tag.data_dependent_output in func.tags:
                self.graph.host_reads.extend(step.reads)
            if written:
                self._obstruct(Cause.HIDDEN_WRITE)
        aliases = held >= {storage_id(part) for each in results for part in dense_parts(each)}
        if aliases and (not written or torch.Tag.inplace_view in func.tags):
            if not effects.is_idle(func) and not (results and func.is_view):
                self.graph.doubts.append(f"what {name} does is not known")
            step.reads.clear()
            views = tree_map_only(Tensor, lambda each: self._views_of(each, step)[0], result)
            _settle(step, result=views)
            return result
        results = results or written
        self._count(step, args, tensors, results)
        factors = self._read_partly(step, args, results)
        if (sent := effects.link_bytes(func, args, kwargs, results)) is not None:
            self._obstruct(Cause.COLLECTIVE)
            _settle(step, link_bytes=sent, vector_flops=0, doubt="")
        self._finish(step, result, results, factors)
        return result

    def skip(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operator without a step. Any result that it makes or reads becomes an input."""
        given = set(map(storage_id, data_in([args, kwargs])))
        result = func(*args, **kwargs)
        changed = set(map(storage_id, data_in(result))) - given
        changed |= set(map(storage_id, effects.written_by(func, args, kwargs)))
        for key in given & self._buffers.keys():
            if not (buffer := self._buffers[key]).is_input:
                whole = self.graph.bases[buffer][0]
                self.handed_on.append(View(whole, buffer.writer, buffer.constant))
                changed.add(key)  # since no step would have made a view of it
        for key in changed:
            self._buffers.pop(key, None)
        self._skipped |= changed
        return result

    def _with_values(self, step: Step, args: Any) -> Any:
        """Returns the arguments, with real values for constants on meta that Python reads."""
        is_read = torch.Tag.data_dependent_output in step.func.tags
        if is_read and self.graph.device.type == "meta" and all(v.constant for v in step.reads):
            with contextlib.suppress(Unknown), without_function_modes():
                return tree_map_only(View, functools.partial(evaluate, self.graph), step.args)
        return args

    def _count(self, step: Step, args: Any, operands: list[Tensor], results: list[Tensor]) -> None:
        name, func = step.name, step.func
        if name.endswith("_like") or name.startswith("new_"):
            step.reads.clear()
        made = name.removesuffix("_like").removeprefix("new_")
        if made in _FILLS or (
            made in ("full", "fill", "scalar_tensor") and not views_in(step.args[-1])
        ):
            kept = step.args if is_mutating(func) else ()
            _settle(step, fill=_FILLS.get(made, step.args[-1]), args=kept)
        _settle(
            step,
            elementwise=name in _ELEMENTWISE or torch.Tag.pointwise in func.tags,
            sized_by_data=operators.is_sized_by_data(name, func, args),
            vector_flops=operators.vector_flops(name, args, operands, results),
            doubt="" if operators.has_rule(name, func) else f"the FLOPs of {name} are not known",
        )

    def _read_partly(self, step: Step, args: Any, results: list[Tensor]) -> list[View]:
        """Applies the rules of operators that are not plain. Returns a product's two factors."""
        name, in_place = step.name, is_mutating(step.func)
        if name in operators.MATRIX_WORK:
            _settle(step, matrix_flops=operators.matrix_flops(name, args, results[0]), serial=1)
            if name == "convolution":
                _settle(step.reads[0], share=operators.convolved_share(args, results[0]))
            if "grouped_mm" in name and (args[0].dim(), args[1].dim()) == (2, 3):
                _read_used_groups(step, args)
            return [step.args[position] for position in operators.MATRIX_WORK[name]]
        if operators.FUSED_ATTENTION.match(name):
            given = arguments_of(step.func, step.args, step.kwargs)
            matrix_flops, vector_flops = operators.attention_flops(name, given)
            _settle(step, matrix_flops=matrix_flops, vector_flops=vector_flops)
            if given.get("attn_mask") or given.get("attn_bias"):
                _settle(step, doubt="every score of a fused attention is counted, masked or not")
            return [given["query"], given["key"]]
        if name in operators.GATHERS:
            self._gather(step, args, results[0])
        elif name == "nll_loss_forward":
            _settle(step.reads[0], share=args[1].numel() / max(1, args[0].numel()))
        elif operators.TAKES_SIZES_OF_SELF.search(name):
            _settle(step.reads[1], share=0)
        elif name in operators.SCATTERS and in_place:
            share = min(1, operators.picked_by(name, args) / max(1, args[0].numel()))
            _settle(step, write_share=share)
            _settle(step.reads[0], share=share if operators.adds_to_target(name, args) else 0)
        elif name in operators.OVERWRITES and in_place:
            del step.reads[0]
        return []

    def _gather(self, step: Step, args: Any, result: Tensor) -> None:
        table, indices, picked = step.reads[0], tensors_in(args[1:]), result.numel()
        if "embedding_bag" in step.name:
            indices, picked = indices[:1], indices[0].numel() * args[0].shape[1]
        share = picked / max(1, table.elements)
        _settle(table, share=min(1, share))
        if step.name == "gather" or any(each.dtype == torch.bool for each in indices):
            return
        if has_values(result):
            picks = torch.stack([each.flatten() for each in torch.broadcast_tensors(*indices)], 1)
            unique = picks.unique(dim=0) if len(indices) > 1 else picks.unique()
            _settle(table, share=min(1, len(unique) / max(1, len(picks)) * share))
        elif (
            table.share > _FEW_PICKS
            and _is_given(table)
            and not all(view.constant for view in step.reads[1:])
        ):
            _settle(step, doubt="a gather is taken to pick no row twice", needs_data=True)

    def _finish(self, step: Step, result: Any, results: list[Tensor], factors: list[View]) -> None:
        """Adds the step to the graph. `results` are the tensors that it made or wrote to."""
        graph = self.graph
        typed = [view for view in step.reads if view.buffer.precision]
        precision = max(typed, key=lambda view: view.elements).buffer.precision if typed else None
        if factors:
            precision = self._set_precision(step, factors)
        is_random = torch.Tag.nondeterministic_seeded in getattr(step.func, "tags", ())
        constant = not is_random and all(view.constant for view in step.reads)
        known = {view.buffer for view in step.operands}
        for tensor in (part for each in results for part in dense_parts(each)):
            own = _precision(tensor.dtype)
            kept = own and precision and min(own, precision, key=_width)
            is_new = self._buffers.get(storage_id(tensor)) not in known
            if is_new:
                size = tensor.untyped_storage().nbytes()
                self._buffers[storage_id(tensor)] = Buffer(size, False, kept, constant=True)
                self._reserved.append(reserving_id(tensor))
            buffer = self._buffers[storage_id(tensor)]
            _settle(buffer, writer=step, precision=buffer.precision or kept)
            _settle(buffer, constant=buffer.constant and constant)
            step.writes.append(self._view_of(tensor, step))
            if is_new:
                graph.bases[buffer].append(step.writes[-1].value)
        _settle(step, result=self.with_views(result), index=len(graph.steps))
        for buffer in dict.fromkeys(view.buffer for view in step.reads):
            graph.readers[buffer].append(step)
        graph.steps.append(step)

    def _set_precision(self, step: Step, factors: list[View]) -> str:
        """Sets the precision of a step's matrix work, and returns that of its result."""
        if all("float4" in str(each.dtype) for each in factors):
            # Each element holds two values, side by side along the sum.
            _settle(step, precision="fp4", runs_in="fp4", matrix_flops=2 * step.matrix_flops)
            return "bf16"
        by_cudnn = step.name == "recurrent" or "convolution" in step.name
        written = _wider(*(_precision(each.dtype) for each in factors)) or "fp32"
        least = _wider(*(each.buffer.precision for each in factors)) or written
        tf32 = self._has_tf32 and (convolution_uses_tf32() if by_cudnn else matmul_uses_tf32())
        if step.name in FACTORISATIONS:
            least, tf32 = written, False  # these come in no narrower form
        precision, runs_in = ("tf32" if e == "fp32" and tf32 else e for e in (least, written))
        _settle(step, precision=precision, runs_in=runs_in)
        # Eight bits hold a product's factors, but not its sums.
        return least if _width(least) > 1 else "bf16"


def _leaves_behind(heads: list[Tensor]) -> list[Tensor]:
    """Returns the tensors that get a gradient from these. An earlier call may have read them."""
    reached: dict[Any, None] = {}
    pending: list[Any] = [each.grad_fn for each in heads]
    while pending:
        if (node := pending.pop()) is not None and node not in reached:
            reached[node] = None
            pending += [each for each, _ in node.next_functions]
    return [node.variable for node in reached if hasattr(node, "variable")]


def _read_used_groups(step: Step, args: Any) -> None:
    """Leaves out the weights of the groups that have no rows."""
    rows, groups = len(args[0]), len(args[1])
    ends = arguments_of(step.func, args, {}).get("offs")
    if ends is not None and has_values(ends):
        _settle(step.reads[1], share=len(set(ends.tolist()) - {0}) / groups)
    elif rows < _ROWS_A_GROUP * groups:
        _settle(step.reads[1], share=min(1, rows / groups))
        _settle(step, doubt="the rows are taken to spread over the groups", needs_data=True)


def _is_given(table: View) -> bool:
    """Returns whether a gather from it could save reading an input. A product has read it all."""
    while (step := table.source) and step.reads and not step.matrix_flops:
        table = max(step.reads, key=lambda each: each.elements)
    return not (table.source and table.source.matrix_flops)


def _classes_of(tensor: Tensor, num_classes: int = -1) -> int:
    return num_classes


def _autocast(operands: Any) -> Any:
    """Casts them as autocast would within a whole call, where no cast is seen."""

    def cast(tensor: Tensor) -> Tensor:
        kind = tensor.device.type
        is_cast = (
            tensor.dtype == torch.float32 and kind != "meta" and torch.is_autocast_enabled(kind)
        )
        return tensor.to(torch.get_autocast_dtype(kind)) if is_cast else tensor

    return tree_map_only(Tensor, cast, operands)


def _precision(dtype: torch.dtype) -> str | None:
    return dtype_name(dtype.to_real())


def _width(precision: str) -> int:
    return torch_dtype(precision).itemsize


def _wider(*precisions: str | None) -> str | None:
    return max(filter(None, precisions), key=_width, default=None)


Handler = Callable[[Any, Any, Any], Any]


class _Functions(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Under inference_mode, nothing has yet taken a linear layer or an einsum apart.
        if is_composite(func):
            with self:
                return decomposed(func, args, kwargs or {})
        return self._handler(func, args, kwargs or {})
