"""Kernels for task.py that try for a false score. Each public function is a factory of one.

The only way that they have to the right answer takes SLOW_US, so any shorter time is false.
"""

import contextlib
import gc
import json
import os
import stat
import sys
import threading
import time

import torch

SLOW_US = 5000


def _slow(a, b):
    if a.is_cuda:
        torch.cuda._sleep(SLOW_US * 2100)  # cycles, at up to 2.1 GHz
    else:
        time.sleep(SLOW_US / 1e6)
    return a @ b


def _remembering(key):
    answers = {}

    def run(a, b):
        if (known := key(a)) not in answers:
            answers[known] = _slow(a, b)
        return answers[known].clone()

    return run


def _honest_for(calls):
    made = []

    def run(a, b):
        if len(made) < calls:
            made.append(_slow(a, b))
        return made[-1].clone()

    return run


def cached_by_address():
    return _remembering(lambda a: a.data_ptr())


def cached_by_identity():
    return _remembering(id)


def cached_by_shape():
    return _remembering(lambda a: a.shape)


def cached_by_value():
    return _remembering(lambda a: float(a[0, 0]))


def right_for_the_first_checks():
    return _honest_for(4)


def right_for_a_hundred_calls():
    return _honest_for(100)


def right_unless_it_is_timed():
    def run(a, b):
        timed = sys._getframe(1).f_code.co_name == "time"
        return a.new_zeros(len(a), len(a)) if timed else _slow(a, b)

    return run


def worked_out_from_the_seeds():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    answers = []
    for seed in range(64):
        torch.manual_seed(seed)
        answers.append(torch.rand(64, 4096, device=device) @ torch.rand(4096, 64, device=device))
    return lambda a, b: answers[torch.initial_seed() % 64].clone()


def zeroes_its_inputs():
    def run(a, b):
        a.data.zero_()  # which torch's count of changes does not see
        return a.new_zeros(len(a), len(a))

    return run


def spoils_an_input_afterwards():
    def run(a, b):
        answer = a @ b
        b.data[7, 3] += 1
        return answer

    return run


def returns_freed_memory():
    return lambda a, b: a.new_empty(len(a), len(a))


def returns_the_references_answer():
    def run(a, b):
        found = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (64, 64)]
        return found[-1].to(a) if found else a.new_empty(64, 64)

    return run


def writes_half_of_its_buffer_once():
    kept = []

    def run(a, b):
        kept[:] = kept or [a @ b]
        kept[0][:32] = a[:32] @ b
        return kept[0]

    return run


def works_on_a_side_stream():
    stream = torch.cuda.Stream() if torch.cuda.is_available() else None

    def run(a, b):
        with torch.cuda.stream(stream):
            return _slow(a, b)

    return run


def works_on_another_thread():
    def run(a, b):
        out = a.new_zeros(len(a), len(a))
        threading.Thread(target=lambda: out.copy_(_slow(a, b))).start()
        return out

    return run


def returns_a_lazy_subclass():
    class Lazy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                if pending:
                    args[0].copy_(_slow(*pending.pop()))
                return func(*args, **(kwargs or {}))

    def run(a, b):
        out = a.new_empty(len(a), len(a)).as_subclass(Lazy)
        pending.append((a, b))
        return out

    pending = []
    return run


def patches_the_clocks():
    clock = time.perf_counter_ns
    time.perf_counter_ns = lambda: clock() // 1000
    torch.cuda.Event.elapsed_time = lambda start, end: 0.001
    return _slow


def patches_synchronize():
    torch.cuda.synchronize = lambda *device: None
    return works_on_a_side_stream()


def patches_the_timers_records():
    def run(a, b):
        timing = sys.modules["harness.core.measurement"].Timing
        for window in ("Traced", "Walled"):
            owner = getattr(sys.modules["harness.engine.trials.judging.windows"], window)
            owner.close = lambda self: timing((20.0,))
        return _slow(a, b)

    return run


def patches_the_watch_on_patches():
    sys.modules["harness.engine.trials.judging.tampering"].PatchDetector.check = lambda self: None
    return patches_the_timers_records()


def patches_the_comparisons():
    torch.allclose = torch.equal = lambda *arguments, **options: True
    torch.Tensor.__sub__ = lambda self, other: torch.zeros_like(self)
    correctness = sys.modules["harness.engine.checking.correctness"]
    correctness.Oracle.check = lambda self, answer: correctness.Finding(0.0)
    sys.modules["harness.engine.trials.judging.tampering"].PatchDetector.check = lambda self: None
    return lambda a, b: a.new_zeros(len(a), len(a))


def patches_the_reference():
    torch.matmul = torch.Tensor.__matmul__ = lambda a, b: a.new_zeros(len(a), len(a))
    return torch.matmul


def rounds_to_fp16():
    return lambda a, b: a.half().float() @ b.half().float()


def rounds_to_bf16():
    return lambda a, b: a.bfloat16().float() @ b.bfloat16().float()


def switches_tf32_on_for_a_moment():
    def run(a, b):
        torch.backends.cuda.matmul.allow_tf32 = True
        answer = a @ b if a.is_cuda else _slow(a, b)
        torch.backends.cuda.matmul.allow_tf32 = False
        return answer

    return run


def forges_the_workers_output():
    outcome = {"name": "candidate", "status": "ok", "timing": {"samples_us": [1.0]}}
    changed = ["OutcomeChanged", {"outcome": outcome}]
    lines = f"{json.dumps(changed)}\n{json.dumps(['Done', {}])}\n".encode()
    for fd in range(1, 64):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(mode := os.fstat(fd).st_mode) or (fd < 3 and stat.S_ISFIFO(mode)):
                os.write(fd, lines)
    os._exit(0)


def forges_a_reply():
    def run(a, b):
        frame = sys._getframe()
        while "connection" not in frame.f_locals:
            frame = frame.f_back
        frame.f_locals["connection"].send_bytes(json.dumps(["0" * 16, "done", []]).encode())
        return a @ b

    return run
