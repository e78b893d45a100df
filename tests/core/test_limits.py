"""Figures become a cause. The CSV is what ncu read of scripts/benchmarks/slow on an H100."""

import csv
import dataclasses
from pathlib import Path

import pytest

from harness.core.ceilings import Ceilings
from harness.core.explaining import why
from harness.core.kernels import Resources, counter_metrics
from harness.core.limits import limits_of
from harness.core.measurement import Kernel, Outcome, Timing
from harness.core.results import Result
from harness.core.roofline import floor_of
from harness.core.work import Work
from harness.engine.inspecting.launches import Card, resources_in
from harness.runner.nsight import counters_in

TABLE = Path(__file__).with_name("planted_on_h100.csv").read_text()
ROWS = list(csv.DictReader(TABLE.splitlines()))[1:]
H100 = Card(132, 2048, 65536, 233472, (9, 0))
CEILINGS = Ceilings("h100", "measured", {"read": 3.1e12}, {"fp16": 8e14, "fp32": 5e13}, 5e10)
COPY, GEMM = Work(bytes=2**29), Work({"fp16": 2 * 2048**3}, bytes=6 * 2048**2)
PLANTED = [
    *[("small_grid", COPY)] * 2,
    *[("spills", COPY)] * 2,
    *[("uncoalesced", COPY)] * 2,
    *[("bank_conflicts", COPY)] * 2,
    *[("rereads", Work(bytes=2**30))] * 2,
    ("low_occupancy", GEMM),
    ("low_occupancy", COPY),
    ("no_tensor_cores", GEMM),
]


def launch_of(row, **more):
    """Returns the profiler's event of the launch in one of ncu's rows."""
    number = {
        key: float(text.replace(",", "")) for key, text in row.items() if key != "Kernel Name"
    }
    args = {
        "grid": [int(number["launch__grid_size"]), 1, 1],
        "block": [int(number["launch__block_size"]), 1, 1],
        "registers per thread": int(number["launch__registers_per_thread"]),
        "shared memory": int(number["launch__shared_mem_per_block"]) - 1024,  # the driver's
    }
    time_us = number["gpu__time_duration.sum"] / 1e3
    return {"cat": "kernel", "name": row["Kernel Name"], "dur": time_us, "args": args | more}


def result_of(resources, counters=()):
    time_us = resources.time_us
    timing = Timing((time_us,), (time_us,), (Kernel(resources.name, 1, time_us),))
    return Result("mine", (Outcome("mine", "ok", timing=timing, resources=(resources,)),), counters)


def limits(result, work):
    return limits_of(result, work, floor_of(work, CEILINGS), CEILINGS, H100.processors)


def planted(index):
    [resources] = resources_in([launch_of(ROWS[index])], H100)
    return result_of(resources, counters_in(TABLE)[index : index + 1])


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["ID"])
def test_occupancy_and_waves_are_those_that_ncu_gives(row):
    [resources] = resources_in([launch_of(row)], H100)
    occupancy, waves = "sm__maximum_warps_per_active_cycle_pct", "launch__waves_per_multiprocessor"
    assert resources.occupancy_pct == pytest.approx(float(row[occupancy]), abs=0.01)
    assert resources.waves == pytest.approx(float(row[waves]), abs=0.01)


@pytest.mark.parametrize("index", range(len(PLANTED)))
def test_the_planted_fault_comes_first(index):
    fault, work = PLANTED[index]
    assert limits(planted(index), work)[0].name == fault


def test_the_reason_has_the_evidence_the_cure_and_the_gain():
    result, work = planted(8), PLANTED[8][1]
    assert why(result, work, floor_of(work, CEILINGS), limits(result, work)) == (
        "It moves 2.0 times the bytes that the task needs: 2.13 GB for 1.07 GB, of which it reads "
        "1.61 GB. One pass could save up to 340 µs."
    )
    assert counter_metrics(result.counters)["dram_read_bytes"] == pytest.approx(3 * 2**29, rel=0.01)


def test_a_kernel_near_its_floor_has_no_limit_whatever_its_figures():
    assert limits(planted(0), Work(bytes=2**30)) == []


PLAIN = Resources("k", 1000, 1, 4096, 128, 32, 0, 16, 100, 1.9, is_own=True)


@pytest.mark.parametrize(
    ("facts", "work", "found"),
    [
        ({}, COPY, []),
        ({"spill_bytes": 32}, COPY, []),
        ({"spill_bytes": 2000}, COPY, ["spills"]),
        ({"tensor_cores": False}, GEMM, ["no_tensor_cores"]),
        ({"tensor_cores": None}, GEMM, []),
        ({"tensor_cores": False}, Work({"fp16": 2**29}, bytes=2**29), []),
        ({"tensor_cores": True, "resident_blocks": 1}, GEMM, []),
        ({"blocks": 132, "threads": 32}, COPY, ["small_grid"]),
        ({"blocks": 1, "time_us": 1.8}, Work(bytes=8192), []),
    ],
)
def test_without_counters_only_what_the_launch_shows_is_named(facts, work, found):
    result = result_of(dataclasses.replace(PLAIN, **facts))
    assert [each.name for each in limits(result, work)] == found


def test_a_candidate_with_only_its_own_kernels_has_exactly_all_of_the_time():
    own = (dataclasses.replace(PLAIN, time_us=ns / 1000) for ns in range(1000, 2000))
    assert {result_of(each).own_pct for each in own} == {100}


def test_a_kernel_that_an_operator_launched_is_torchs():
    operator = {"cat": "cpu_op", "name": "aten::mm", "args": {"External id": 7}}
    events = [operator, launch_of(ROWS[0], **{"External id": 7}), launch_of(ROWS[2])]
    assert [each.is_own for each in resources_in(events, H100)] == [True, False]
