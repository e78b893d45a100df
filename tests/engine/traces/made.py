"""Traces in the profiler's format, written by hand so that every time is known."""

import itertools
import json
import math

BF16 = "c10::BFloat16"
H100 = "NVIDIA H100 80GB HBM3"


class Made:
    """Each call adds events after those so far. A kernel starts 1,000 µs after its launch."""

    def __init__(self, card=H100):
        self.card, self.events, self.now, self._ids = card, [], 0.0, itertools.count(1)

    def _add(self, category, name, start, duration, thread=1, **args):
        event = {"ph": "X", "cat": category, "name": name, "pid": 7, "tid": thread}
        self.events.append(event | {"ts": 1e9 + start, "dur": duration, "args": args})

    def kernel(self, name, us, launch="cudaLaunchKernel", category="kernel", delay=0, **args):
        def add():
            link = next(self._ids)
            if launch:
                self._add("cuda_runtime", launch, self.now, 0.5, correlation=link)
            start = self.now + 1000 + delay
            self._add(category, name, start, us, 9, correlation=link, device=0, **args)
            self.now += us

        return add

    def operator(self, name, arguments, *within, category="cpu_op", **more):
        """An argument is a tensor as (type, sizes), a value as its text, or None."""

        def add():
            start = self.now
            for each in within:
                each()
            noted = [_noted(each) for each in arguments]
            keys = "Input type", "Input Dims", "Input Strides", "Concrete Inputs"
            args = {key: [each[at] for each in noted] for at, key in enumerate(keys)}
            self._add(category, name, start, self.now - start, **args, **more)

        return add

    def product(self, m, k, n, us, dtype=BF16, kernel="gemm"):
        factors = [(dtype, [m, k]), (dtype, [k, n])]
        return self.operator("aten::mm", factors, self.kernel(kernel, us))

    def run(self, *calls):
        for each in calls:
            each()
        return self

    def wait(self, us):
        return lambda: setattr(self, "now", self.now + us)

    def text(self):
        cards = [{"id": 0, "name": self.card}]
        return json.dumps({"deviceProperties": cards, "traceEvents": self.events}, indent=1)

    def save(self, path):
        path.write_text(self.text(), encoding="utf-8")
        return path


def _noted(argument):
    if argument is None:
        return "", [], [], ""
    if isinstance(argument, str):
        return "ScalarList" if argument.startswith("[") else "Scalar", [], [], argument
    kind, sizes = argument
    return kind, sizes, _strides(sizes), ""


def _strides(sizes):
    if sizes and isinstance(sizes[0], list):  # a list of tensors
        return list(map(_strides, sizes))
    return [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


def busy_day(card=H100):
    """Returns a trace with 300 µs of products, 160 of other rows, and 40 of idle time."""
    made = Made(card)
    return made.run(
        made.operator("aten::matmul", [], made.product(1024, 512, 2048, 100)),
        made.product(1024, 512, 2048, 200),
        made.wait(40),
        made.kernel("ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevComm*)", 70),
        made.operator(
            "aten::copy_",
            [(BF16, [8]), (BF16, [8]), "False"],
            made.kernel("Memcpy HtoD (Pinned -> Device)", 30, category="gpu_memcpy"),
        ),
        made.operator(
            "mine::fused", [(BF16, [4])], made.kernel("replayed", 25, "cudaGraphLaunch", grid=[2])
        ),
        made.operator("triton_poi_fused_add_0", [(BF16, [64])], made.kernel("triton_", 20)),
        made.kernel("<b>early</b>", 15, launch=None),
    )
