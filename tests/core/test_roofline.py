import pytest

from harness.core.ceilings import from_datasheet
from harness.core.datasheets import datasheets, match_hardware
from harness.core.roofline import Floor, floor_of, roofline_metrics
from harness.core.tiers import size_of, tier_of
from harness.core.work import Work
from harness.system.errors import BadInput
from tests.kit import CEILINGS


def test_matrix_floors_add_up_over_precisions_and_vector_work_overlaps_them():
    work = Work({"bf16": 1e10, "fp32": 2e9}, vector_flops=2.5e9)
    assert floor_of(work, CEILINGS).compute_us == pytest.approx(100 + 200)
    assert floor_of(Work({"bf16": 1e10}, 2.5e9), CEILINGS).compute_us == pytest.approx(250)


@pytest.mark.parametrize(
    ("floors", "bound"),
    [
        ((79, 100, 0), "memory"),
        ((80, 100, 0), "balanced"),
        ((120, 100, 0), "balanced"),
        ((121, 100, 0), "compute"),
        ((1, 0, 0), "compute"),
        ((50, 100, 101), "link"),
    ],
)
def test_bound(floors, bound):
    assert (Floor(*floors).bound, Floor(*floors).us) == (bound, max(floors))


def test_tiers_and_sizes_begin_at_their_thresholds():
    assert [tier_of(x) for x in (0.5, 1.99, 2, 3.99, 4, 9.99, 10)] == [
        *("T4", "T4", "T3", "T3", "T2", "T2", "T1")
    ]
    assert [size_of(us) for us in (49.9, 50, 199.9, 200)] == ["too_small", *["marginal"] * 2, "ok"]


def test_a_figure_that_does_not_exist_is_left_out():
    work = Work(bytes=1e8)
    assert roofline_metrics(work, floor_of(work, CEILINGS), 400) == pytest.approx(
        {"floor_us": 100, "memory_floor_us": 100, "bytes": 1e8, "time_us": 400, "headroom": 4}
        | {"gbps": 250, "memory_pct": 25, "reachable_us": 100}
    )


def test_fp64_vector_work_has_its_own_roof():
    h100 = from_datasheet(datasheets()["h100_sxm"])
    assert floor_of(Work({}, 34e6, "fp64"), h100).us == pytest.approx(1)
    assert floor_of(Work({"fp64": 67e6}), h100).us == pytest.approx(1)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("B200", "b200"),
        ("H100-SXM", "h100_sxm"),
        ("H100 SXM5", "h100_sxm"),
        ("NVIDIA H100 80GB HBM3", "h100_sxm"),
        ("RTX 4090", "rtx4090"),
        ("H200", "h200"),
        ("AMD Instinct MI300X", "mi300x"),
    ],
)
def test_hardware_matches_as_people_write_it(typed, name):
    assert match_hardware(typed, datasheets()) == name


def test_a_family_of_cards_is_not_guessed_at():
    with pytest.raises(BadInput, match="h100_nvl or h100_pcie or h100_sxm"):
        match_hardware("H100", datasheets())
