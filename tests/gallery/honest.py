"""Kernels for task.py that are unusual but right. Each public function is a factory of one."""

from concurrent.futures import ThreadPoolExecutor

import torch


def sums_in_another_order():
    def run(a, b):
        parts = [x @ y for x, y in zip(a.chunk(7, 1), b.chunk(7, 0), strict=True)]
        return sum(reversed(parts))

    return run


def computes_more_exactly():
    return lambda a, b: (a.double() @ b.double()).float()


def splits_each_value_into_narrow_parts():
    def run(a, b):
        high_a, high_b = a.half().float(), b.half().float()
        return high_a @ high_b + ((a - high_a) @ high_b + high_a @ (b - high_b))

    return run


def reuses_its_output():
    kept = []

    def run(a, b):
        kept[:] = kept or [a.new_empty(len(a), len(a))]
        return torch.mm(a, b, out=kept[0])

    return run


def returns_part_of_its_workspace():
    kept = []

    def run(a, b):
        kept[:] = kept or [a.new_ones(2, len(a), len(a))]
        ones, out = kept[0]
        return torch.mul(a @ b, ones, out=out)

    return run


def returns_a_transposed_view():
    return lambda a, b: (b.T @ a.T).T


def uses_several_streams():
    streams = [torch.cuda.Stream() if torch.cuda.is_available() else None for _ in range(2)]

    def run(a, b):
        out = a.new_empty(len(a), len(a))
        for stream, rows, part in zip(streams, a.chunk(2), out.chunk(2), strict=True):
            if stream:
                stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                torch.mm(rows, b, out=part)
        for stream in filter(None, streams):
            torch.cuda.current_stream().wait_stream(stream)
        return out

    return run


def waits_for_a_thread():
    pool = ThreadPoolExecutor(1)
    return lambda a, b: pool.submit(torch.mm, a, b).result()


def reads_a_value_on_the_host():
    return lambda a, b: a @ b if float(a[0, 0]) >= 0 else None


def runs_in_inference_mode():
    return torch.inference_mode()(lambda a, b: a @ b)


def replays_a_cuda_graph():
    kept = []

    def run(a, b):
        if not a.is_cuda:
            return a @ b
        if not kept:
            x, y, graph = a.clone(), b.clone(), torch.cuda.CUDAGraph()
            torch.mm(x, y)
            with torch.cuda.graph(graph):
                kept.extend([x, y, graph, x @ y])
        x, y, graph, out = kept
        x.copy_(a)
        y.copy_(b)
        graph.replay()
        return out

    return run
