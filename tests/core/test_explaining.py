import json

import pytest

from harness.core.explaining import why
from harness.core.kernel_names import short_kernel_name
from harness.core.limits import limits_of
from harness.core.measurement import Kernel, Launch, Outcome, Timing
from harness.core.results import Result
from harness.core.roofline import floor_of
from harness.core.work import Work
from harness.report.kernels import kernel_table, kernel_trace
from tests.kit import CEILINGS


def result(us, kernels, busy_us=None, moved=None, launches=()):
    timing = Timing((us,), (busy_us or us,), tuple(Kernel(*k) for k in kernels), launches=launches)
    return Result("eager", (Outcome("eager", "ok", timing=timing, moved_bytes=moved),))


# At 1 TB/s, 1e8 bytes take 100 µs.
@pytest.mark.parametrize(
    ("found", "least", "said"),
    [
        (
            result(420, [("a", 5, 420)], moved=4.1e8),
            1e8,
            "5 kernels move 4.1 times the bytes that the task needs. Fusing them could save up "
            "to 310 µs",
        ),
        (result(200, [("a", 2, 200)], moved=9e8), 1e8, "could save up to 100 µs."),
        (
            result(300, [("a", 10, 120)], busy_us=120),
            1e8,
            "The GPU waits for 180 µs between its 10 kernels.",
        ),
        (result(400, [("a", 1, 400)], moved=1e8), 1e8, "reaches only 25% of the memory bandwidth."),
        (result(400, [("a", 1, 100), ("b", 1, 300)]), 1e8, "Of 2 kernels, b takes 75%."),
        (
            result(104, [("a", 1, 104)]),
            1e8,
            "It reaches 96% of the memory bandwidth, which leaves little.",
        ),
        (result(8, [("a", 1, 8)]), 3e6, "Launch-bound: the floor is 3 µs"),
    ],
)
def test_the_sentence_names_the_largest_cause(found, least, said):
    work = Work(bytes=least)
    floor = floor_of(work, CEILINGS)
    assert said in why(found, work, floor, limits_of(found, work, floor, CEILINGS, 100))


def test_the_table_has_shares_and_the_trace_has_a_row_for_each_stream():
    launches = Launch(0, 7, 0, 20), Launch(1, 9, 40, 60)
    found = result(100, [("a", 1, 20), ("b", 1, 60)], busy_us=80, launches=launches)
    rows = [line.rstrip(",") for line in kernel_table([found]).splitlines()[1:]]
    assert rows == ["eager,b,1,60,60.0", "eager,a,1,20,20.0"]
    spans = [each for each in json.loads(kernel_trace([found]))["traceEvents"] if each["ph"] == "X"]
    assert [(e["name"], e["ts"], e["dur"]) for e in spans[1:]] == [("a", 0, 20), ("b", 40, 60)]
    assert len({each["tid"] for each in spans}) == 3


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("void at::native::(anonymous namespace)::cunn_SoftMax<4, float>(float*)", "cunn_SoftMax"),
        (
            "void at::elementwise_kernel<2, BinaryFunctor<MulFunctor<float>>>(int)",
            "elementwise_kernel<MulFunctor>",
        ),
        ("_ZN7cutlass13device_kernelIN4gemm13GemmUniversalIfEE", "device_kernel<GemmUniversal>"),
        ("Memset (Device)", "Memset (Device)"),
    ],
)
def test_a_kernels_name_is_cut_to_what_tells_it_apart(name, short):
    assert short_kernel_name(name) == short
