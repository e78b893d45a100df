"""Tables of reference times, as people save them."""

import dataclasses
from pathlib import Path

import pytest

from harness.analysis.gates.tables import parse_table, read_table
from harness.core.measurement import Outcome
from harness.core.request import Candidate, Gate
from harness.core.spec import GateTime
from harness.core.verdict import verdict_of
from harness.system.errors import BadInput
from tests.kit import measurement_of, spec_of, timed


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("step,m,time_ms\n1,128,0.105\n2,4096,1.678\n", "utf-8"),
        (
            "My times;;\r\n\r\nStep;M;Time (ms)\r\n1;128;0,105\r\n2;4.096;1,678\r\n;;\r\n",
            "utf-8-sig",
        ),
        ("sep=;\nSTEP;M;TIME [µs]\n01;128,0;105\n2;4 096;1.678,0\n", "cp1252"),
        ("step\tm\ttime_us\n1.0\t128\t1.05E+02\n2\t4096\t1678\n", "utf-16"),
        ('step, m, time_ms\n1, 128, "0,105"\nstep,m,time_ms\n2,"4,096","1,678",\n', "utf-8"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text, encoding):
    Path("t.csv").write_bytes(text.encode(encoding))
    rows = [(each.step, each.shape, each.time_us) for each in read_table("t.csv")]
    assert rows == [("1", {"m": "128"}, 105), ("2", {"m": "4096"}, 1678)]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "expected a header"),
        ("m,time\n1,2\n", "needs its unit"),
        ("m,time_ms\n", "no rows"),
        ("m,time_ms\n1,0,5\n", "line 2: expected 2 cells"),
        ('m,time_us\n1,"1,678"\n', "line 2: expected a time whose ',' could not mark both"),
        ("m;time_us\n1;1.678\n2;950\n", "line 2: expected a time whose '.' could not mark both"),
        ("step,m,time_us\n1,8,5\n,16,5\n", "line 3 has no step"),
        ("m;time_ms\n1;0,5\n2;1.5\n", "line 3: expected a time above zero"),
        ("m,time_ms\n1,nan\n", "line 2"),
        ("m,time_ms\n1,0\n", "line 2"),
        ("m,time_ms,time_us\n1,1,1\n", "one time column"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(text, said):
    with pytest.raises(BadInput, match=said):
        parse_table(text, "t.csv")


def test_the_courses_table_is_whole():
    rows = read_table("tirx_gemm_b200")
    assert len(rows) == 37
    assert (rows[-1].step, rows[-1].shape["m"], rows[-1].time_us) == ("10", "8192", 728)


@pytest.mark.parametrize(
    ("outcome", "timer", "gate"),
    [
        (timed("candidate", 130), None, "pass"),
        (timed("candidate", 130.01), None, "fail"),
        (timed("candidate", 1), "loop", "fail"),
        (Outcome("candidate", "wrong"), None, "fail"),
    ],
)
def test_a_gate_allows_exactly_its_tolerance_on_its_own_timer(outcome, timer, gate):
    spec = spec_of()
    request = dataclasses.replace(spec.request, candidate=Candidate("k"), gate=Gate(table="t"))
    spec = dataclasses.replace(spec, request=request, gate_time=GateTime(100, "t", timer=timer))
    assert verdict_of(spec, measurement_of([outcome])).gate == gate
