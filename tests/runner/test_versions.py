import pytest

from harness.runner.versions import public, requirement, satisfies
from harness.system.errors import BadInput


@pytest.mark.parametrize(
    ("version", "wanted", "fits"),
    [
        ("2.10.3+cu128", "2.10", True),
        ("2.10.0a0+git12", "2.10", True),
        ("2.10.3", "2.1", False),
        ("2.10.3+cu128", "2.10.3", True),
        ("2.10.3+cu128", "2.10.3+cpu", False),
        ("2.10.0.dev1", "2.10.0", False),
        ("unknown", "2.10", False),
        (None, "2.10", False),
    ],
)
def test_a_series_takes_any_of_its_releases_and_a_build_tag_is_optional(version, wanted, fits):
    assert satisfies(version, wanted) == fits


def test_what_is_installed_for_a_version():
    assert [requirement("torch", each) for each in ("2.10", public("2.10.1+cpu"))] == [
        "torch==2.10.*",
        "torch==2.10.1",
    ]
    with pytest.raises(BadInput, match="not a version"):
        satisfies("2.10.0", "2.10x")
