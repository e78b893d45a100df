"""Writes a task file for an operator, from what the profiler noted of its arguments.

Nothing of the trace's text gets into the file: only numbers, and names that torch knows.
"""

import contextlib
import math
import re
from dataclasses import dataclass
from typing import Any

import torch

from harness.engine.graph.codegen.text import Code, called, listed
from harness.engine.graph.obstacles import Mismatch
from harness.engine.internals import (
    is_composite,
    is_dispatched,
    is_mutating,
    parameters_of,
    storage_id,
    tree_leaves,
)
from harness.engine.regions.task_text import Given, task_text
from harness.engine.tensors import tensors_in
from harness.engine.traces.reading import Call
from harness.system.text import shortened

_ATEN = "aten::"
ATTENTION = "scaled_dot_product_attention"
# What these call differs from card to card, so they are rebuilt as they were called.
_WHOLE = (ATTENTION, "batch_norm")
_DTYPES = {
    "float": torch.float32,
    "double": torch.float64,
    "bool": torch.bool,
    "int": torch.int32,
    "c10::Half": torch.float16,
    "c10::BFloat16": torch.bfloat16,
    "signed char": torch.int8,
    "unsigned char": torch.uint8,
    **dict.fromkeys(["short", "short int"], torch.int16),
    **dict.fromkeys(["long", "long int", "long long", "long long int", "__int64"], torch.int64),
    **dict.fromkeys(["unsigned long", "long unsigned int"], torch.uint64),
    "c10::Float8_e4m3fn": torch.float8_e4m3fn,
    "c10::Float8_e5m2": torch.float8_e5m2,
    "c10::Float8_e4m3fnuz": torch.float8_e4m3fnuz,
    "c10::complex<float>": torch.complex64,
}
# The profiler notes these by their numbers in torch's C++.
_ENUMS: dict[str, dict[int, Any]] = {
    "ScalarType": {
        **dict(enumerate([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])),
        5: torch.float16,
        6: torch.float32,
        7: torch.float64,
        9: torch.complex64,
        11: torch.bool,
        15: torch.bfloat16,
        23: torch.float8_e5m2,
        24: torch.float8_e4m3fn,
    },
    "MemoryFormat": {
        0: torch.contiguous_format,
        1: torch.preserve_format,
        2: torch.channels_last,
        3: torch.channels_last_3d,
    },
    "Layout": {0: torch.strided},
}
_NUMBERS = ("Scalar", "ScalarList", "GenericList", "Int", "Double", "Bool")
_POSITIVE = re.compile(
    r"^(log\d*|log1p|r?sqrt|pow|reciprocal|div)_?$|var$|std$|scale|total_weight"
    r"|^(multinomial|bernoulli|poisson|binary_cross_entropy(_backward)?)_?$"
)
# They iterate until they converge, or stop at a matrix that is not positive definite.
_BY_ITS_MATRIX = re.compile(r"cholesky(_ex)?$|linalg_(eig|svd|matrix_exp)")
_INDICES = ("index", "indices", "target")
_LENGTHS = re.compile(r"^cu(m_seq|_seqlens)|^offs|lengths")
# Their other results are seeds, or are not written at all.
_ONE_RESULT = re.compile(r"(attention|attention_for_cpu|attention_forward|batch_norm\w*)$")
_NO_VALUE = "the trace lacks the value of an argument"
_NORMAL, _ABOVE_ZERO, _SMALL_INTEGERS = (0.0, 1.0, -4.0, 4.0), (0.5, 0.1, 0.1, 0.9), (4, 2, 1, 8)


@dataclass(frozen=True)
class Rebuilt:
    text: str
    made_up: tuple[str, ...]  # what the trace lacks, and its time may depend on


def operator_of(call: Call) -> Any:
    """Returns all overloads of the operator, if it is one of torch's own."""
    is_plain = re.fullmatch(rf"{_ATEN}\w+", call.name, re.ASCII)
    packet = getattr(torch.ops.aten, call.name.removeprefix(_ATEN), None) if is_plain else None
    return packet if hasattr(packet, "overloads") else None


def _overloads(call: Call) -> list[Any]:
    """Returns those that could have been called, with the closest number of arguments first."""
    packet = operator_of(call)
    every = [getattr(packet, name) for name in packet.overloads()] if packet else []
    fitting = [e for e in every if is_dispatched(e) and len(parameters_of(e)) >= len(call.types)]
    return sorted(fitting, key=lambda each: len(parameters_of(each)))


def does_work_itself(call: Call) -> bool:
    """Returns whether it is more than a view, or than another name for the operators within it."""
    name, overloads = call.name.removeprefix(_ATEN), _overloads(call)
    if re.match(r"(new_)?empty|resize|set_|_unsafe_view|_local_scalar|\w*_assert", name):
        return False
    own = [each for each in overloads if not (is_composite(each) or each.is_view)]
    own = [each for each in own if torch.Tag.inplace_view not in each.tags]
    return name in _WHOLE or any(not any(e.is_out for e in parameters_of(each)) for each in own)


def rebuilt(call: Call) -> Rebuilt:
    """Returns a task that makes this call. Raises Mismatch with what keeps it from being one."""
    if not call.types or len(call.types) != len(call.sizes):
        raise Mismatch("the trace lacks its shapes")
    # A trace that has strides leaves them out for a sparse tensor, and gives its dense sizes.
    operands = zip(call.types, call.sizes, call.strides, strict=False)
    if any(noted in _DTYPES and sizes and not strides for noted, sizes, strides in operands):
        raise Mismatch("an operand is sparse or opaque, so its sizes do not give its work")
    reasons = []
    for overload in _overloads(call):
        try:
            return _Writer(call, overload).file()
        except _OtherOverload:
            continue
        except Mismatch as why:
            reasons.append(why)
    raise next(iter(reasons), Mismatch("its arguments fit no form of the operator"))


def described(call: Call) -> str:
    """Returns the operator with its tensors, such as `aten::mm bf16[8,64] bf16[64,32]`."""
    words = [call.name]
    for sizes, name in zip(call.sizes, call.types, strict=False):
        dtype = str(_DTYPES.get(str(name).removesuffix("[]"), "")).removeprefix("torch.")
        dtype = dtype.replace("bfloat", "bf").replace("float", "fp")
        for each in filter(None, sizes if _is_list(name) else [sizes]):
            words.append(f"{dtype}[{','.join(map(str, each))}]" if isinstance(each, tuple) else "")
    return " ".join(words)


def _is_list(name: str) -> bool:
    return name == "TensorList" or str(name).endswith("[]")


class _OtherOverload(Exception):
    pass


class _Writer:
    def __init__(self, call: Call, overload: Any) -> None:
        self._call, self._overload = call, overload
        self._name, self._parameters = overload.overloadpacket.__name__, parameters_of(overload)
        self._given: list[Given] = []
        self._made_up: list[str] = []
        self._is_placed = False  # it is told a device

    def file(self) -> Rebuilt:
        args, kwargs = [], {}
        for at, parameter in enumerate(self._parameters[: len(self._call.types)]):
            value = self._argument(at)
            if not parameter.is_keyword:
                args.append(value)
            elif value is not None and not parameter.is_out:
                kwargs[parameter.name] = value
        if not all(each.has_default for each in self._parameters[len(self._call.types) :]):
            raise _OtherOverload
        if not (self._given or self._is_placed):  # it was given only a tensor to write into
            kwargs["device"], self._is_placed = Code("device"), True
        function = f"F.{ATTENTION}" if self._name == ATTENTION else f"aten.{self._name}"
        made = called(function, args, kwargs)
        names = [f"x{at}" for at in range(len(self._given))] or ["blank"]
        lines = [f"device = {names[0]}.device"] * self._is_placed + self._ending(made, names)
        body = "".join(f"    {line}\n" for line in lines)
        source = f"def reference({listed(names)}):\n{body}"
        summary = f"The operator {self._name}, as a trace has it."
        text = task_text(summary, source, self._given, takes_blank=not self._given)
        return Rebuilt(text, tuple(dict.fromkeys(self._made_up)))

    def _ending(self, made: str, names: list[str]) -> list[str]:
        """Tries the call on meta tensors, and returns lines that give what it computes."""
        try:
            meta = torch.device("meta")
            tensors = [
                torch.empty_strided(e.shape, e.strides, dtype=e.dtype, device=meta)
                for e in self._given
            ]
            scope = {"torch": torch, "aten": torch.ops.aten, "F": torch.nn.functional}
            result = eval(made, scope | {"device": meta} | dict(zip(names, tensors, strict=False)))
        except Exception as error:
            if torch.Tag.dynamic_output_shape in self._overload.tags:
                raise Mismatch("its work depends on values, which the trace lacks") from error
            if isinstance(error, NotImplementedError):
                raise Mismatch("torch cannot size its result without running it") from error
            cause = shortened(str(error).partition("\n")[0], 100)
            raise Mismatch(f"torch refuses its arguments as the trace has them ({cause})") from None
        # Not every view is declared as one.
        storages = {storage_id(each) for each in tensors_in(result) if each.layout == torch.strided}
        is_given = storages and storages <= set(map(storage_id, tensors))
        if is_given and not is_mutating(self._overload):
            raise Mismatch("its result is a view of its input")
        if isinstance(result, torch.Tensor) and result.numel():
            return [f"return {made}"]
        if result is None and self._name.startswith("_foreach_"):
            return [made, f"return {listed(names[: len(self._call.sizes[0])])}"]
        results = enumerate(result if isinstance(result, tuple | list) else ())
        kept = [at for at, e in results if isinstance(e, torch.Tensor) and e.numel()]
        kept = kept[:1] if _ONE_RESULT.search(self._name) and "backward" not in self._name else kept
        if not kept:
            raise Mismatch("it has no result")
        return [f"results = {made}", f"return {listed([f'results[{at}]' for at in kept])}"]

    def _argument(self, at: int) -> Any:
        parameter, noted = self._parameters[at], self._call.types[at]
        strides = self._call.strides[at] if at < len(self._call.strides) else ()
        if parameter.kind == "Device":
            self._is_placed = self._is_placed or not self._given
            return Code("device") if not self._given else None
        if "Tensor" in parameter.kind:
            return self._tensors(at, noted, self._call.sizes[at], strides)
        if noted in _NUMBERS:
            return self._number(at)
        if noted:
            raise _OtherOverload
        if parameter.kind == "str":  # the profiler notes no text
            self._made_up.append(f"the argument {parameter.name}")
        if not (parameter.has_default or parameter.is_optional):
            raise Mismatch(_NO_VALUE)
        return parameter.default

    def _tensors(self, at: int, noted: str, sizes: Any, strides: Any) -> Any:
        parameter = self._parameters[at]
        if noted in _NUMBERS[:2] or (noted and _is_list(noted) != ("List" in parameter.kind)):
            raise _OtherOverload
        if parameter.is_out or (not noted and "List" not in parameter.kind):
            return None
        if "List" not in parameter.kind:
            return self._tensor(at, noted, sizes, strides)
        if not (_is_list(noted) and sizes):
            raise Mismatch(f"the trace lacks the sizes of its argument {parameter.name!r}")
        if noted == "TensorList":
            raise Mismatch(f"the trace lacks the dtype of its argument {parameter.name!r}")
        self._made_up.append("the dtype")
        forms = zip(
            sizes, strides if len(strides) == len(sizes) else [()] * len(sizes), strict=True
        )
        return [self._tensor(at, noted.removesuffix("[]"), *form) for form in forms]

    def _tensor(self, at: int, noted: str, sizes: Any, strides: Any) -> Any:
        name = self._parameters[at].name
        if noted not in _DTYPES:
            raise Mismatch("it has a dtype that cannot be made here")
        if not all(type(each) is int and each >= 0 for each in tree_leaves([sizes, strides])):
            raise Mismatch("the trace lacks its shapes")
        dtype, is_pointwise = _DTYPES[noted], torch.Tag.pointwise in self._overload.tags
        if name == "other" and not sizes and is_pointwise and dtype.itemsize == 8:
            return (
                0.5 if dtype.is_floating_point else 2
            )  # a Python number, whose value is not noted
        if len(strides) != len(sizes):
            strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
        form = [list(sizes), list(strides), dtype]
        maker = (
            self._maker(name, form)
            if math.prod(sizes)
            else called("torch.empty", [sizes], {"dtype": dtype})
        )
        self._given.append(Given(tuple(sizes), tuple(strides), dtype, maker))
        return Code(f"x{len(self._given) - 1}")

    def _maker(self, name: str, form: list[Any]) -> str:
        """Returns source that makes a tensor with values that the operator takes."""
        dtype = form[-1]
        if "mask" in name or name in ("condition", "attn_bias"):
            self._made_up.append("a mask")
        if _BY_ITS_MATRIX.search(self._name):
            self._made_up.append("the matrix")
        if dtype.is_floating_point or dtype.is_complex:
            is_positive = _POSITIVE.search(self._name) or _POSITIVE.search(name)
            return called("drawn", [*form, *(_ABOVE_ZERO if is_positive else _NORMAL)], {})
        if name == "offs" and [len(each) for each in self._call.sizes[:2]] == [2, 3]:
            self._made_up.append("the groups' sizes")
            groups, rows = form[0][0], int(self._call.sizes[0][0])
            return f"(torch.arange(1, {groups + 1}) * {rows} // {groups}).to({dtype})"
        if _LENGTHS.search(name):
            raise Mismatch("its work depends on values, which the trace lacks")
        if name in _INDICES:
            self._made_up.append("indices")
            return called("counted", [*form, self._bound()], {})
        if dtype == torch.bool:
            return called("counted", [*form, 1], {})
        return called("drawn", [*form, *_SMALL_INTEGERS], {})

    def _bound(self) -> int:
        """Returns how many rows or classes its indices pick from."""
        at = {each.name: at for at, each in enumerate(self._parameters[: len(self._call.types)])}
        if "num_weights" in at:
            return int(self._number(at["num_weights"]))
        table = self._call.sizes[at.get("self", 0)]
        dim = self._number(at["dim"]) if "dim" in at else int("nll_loss" in self._name)
        with contextlib.suppress(IndexError, TypeError):
            return 1 if "pool" in self._name else int(table[dim])
        return 1

    def _number(self, at: int) -> Any:
        parameter = self._parameters[at]
        if (self._call.types[at] in _NUMBERS[1:3]) != parameter.kind.startswith("List"):
            raise _OtherOverload
        text = str(self._call.values[at]) if at < len(self._call.values) else ""
        if not text and parameter.name in ("alpha", "beta", "non_blocking"):
            return parameter.default
        try:
            if text.startswith("["):
                return [_parsed(each) for each in text[1:-1].split(",") if each.strip()]
            return _ENUMS[parameter.kind][int(text)] if parameter.kind in _ENUMS else _parsed(text)
        except (ValueError, KeyError):
            raise Mismatch(_NO_VALUE) from None


def _parsed(text: str) -> bool | int | float:
    if text.strip() in ("True", "False"):
        return text.strip() == "True"
    return int(text) if re.fullmatch(r"\s*-?\d+\s*", text) else float(text)
