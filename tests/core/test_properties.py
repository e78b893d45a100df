"""Seeded properties. Our parsers read valid input right, and refuse the rest cleanly."""

import contextlib
import dataclasses
import hashlib
import io
import json
import math
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness.analysis.gates.tables import parse_table
from harness.config.placement import split_placement
from harness.core.codec import decode, to_json
from harness.core.datasheets import datasheets, match_hardware
from harness.core.dtypes import TORCH_NAMES, parse_dtype
from harness.core.request import Candidate, Request, TaskRequest
from harness.core.roofline import floor_of
from harness.core.run import Run
from harness.core.spec import GateTime, Sources, Spec
from harness.core.tiers import size_of, tier_of
from harness.core.work import Work
from harness.system.errors import BadInput
from harness.tracking.archive import read_archive
from harness.tracking.journal import dump_run
from tests.kit import CEILINGS

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
amounts = st.floats(0, 1e18)
works = st.builds(
    Work,
    matrix_flops=st.dictionaries(st.sampled_from(["bf16", "fp32"]), amounts),
    vector_flops=amounts,
    bytes=amounts,
    link_bytes=amounts,
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3)
    ),
    max_leaves=6,
)
shapes = st.dictionaries(st.text(), st.integers() | st.booleans() | st.lists(st.integers()))
DTYPES = {"bfloat16": "bf16", "half": "fp16", "float16": "fp16", "float": "fp32", "fp32": "fp32"}
DTYPES |= {"double": "fp64", "float8_e4m3fn": "fp8", "int8": "int8"}
RUN_ID = "a" * 32
RECORD = json.loads(dump_run(Run(RUN_ID, "name", "experiment", 1, 2, {"a": "b"}, {"c": 1.0})))


@seeded
@given(works, st.floats(1, 100), st.floats(1, 100))
def test_the_floor_is_the_longest_of_its_parts_at_the_cards_rates(work, memory, compute):
    peaks = {"bf16": 1e14 * compute, "fp32": 1e13 * compute}
    card = dataclasses.replace(CEILINGS, bytes_per_s={"read": 1e12 * memory}, flops_per_s=peaks)
    matrix_us = work.matrix_flops.get("bf16", 0) / 1e8 + work.matrix_flops.get("fp32", 0) / 1e7
    parts_us = matrix_us / compute, work.vector_flops / 1e7 / compute, work.bytes / 1e6 / memory
    assert floor_of(work, card).us == pytest.approx(max(*parts_us, work.link_bytes / 5e4))


@seeded
@given(st.sampled_from([2.0, 4.0, 10.0, 50.0, 200.0]) | st.floats(1e-9, 1e9), st.booleans())
def test_tiers_and_sizes_change_exactly_at_their_boundaries(value, just_under):
    value = math.nextafter(value, 0) if just_under else value
    assert tier_of(value) == f"T{4 - (value >= 2) - (value >= 4) - (value >= 10)}"
    assert size_of(value) == ("too_small", "marginal", "ok")[(value >= 50) + (value >= 200)]


@seeded
@given(works, shapes, st.text(max_size=99), st.integers(0, 2**63 - 1), st.floats(1e-3, 1e9))
@pytest.mark.slow
def test_a_spec_comes_back_from_json_as_it_was(work, shape, text, seed, us):
    task = TaskRequest(text, shape=shape, args=(text,))
    request = Request(task, candidate=Candidate("k", args={"A": shape}), seed=seed, label=text)
    sources = Sources(text, {text: text})
    spec = Spec(
        request, sources, "bf16", shape, work, candidate=sources, gate_time=GateTime(us, text)
    )
    assert decode(Spec, json.loads(to_json(spec))) == spec


def near(names):
    """Those names as people mangle them, or anything at all."""
    pieces = st.sampled_from([*names, " ", "-", "_", "torch.", "NVIDIA"]) | st.text(max_size=2)
    return st.lists(pieces, max_size=4).map("".join) | st.text()


def in_any_case(text):
    return st.tuples(*(st.sampled_from([each.lower(), each.upper()]) for each in text)).map("".join)


@seeded
@given(st.data(), st.sampled_from(sorted(DTYPES)), st.sampled_from(["", "torch."]))
def test_a_dtype_is_read_however_it_is_spelled(data, spelling, prefix):
    assert parse_dtype(f" {data.draw(in_any_case(prefix + spelling))} ") == DTYPES[spelling]


@seeded
@given(st.data(), st.sampled_from(sorted(datasheets())), st.sampled_from(["", "NVIDIA ", "AMD "]))
def test_a_card_is_found_however_it_is_spelled(data, name, brand):
    typed = name.replace("_", data.draw(st.sampled_from("_- ")))
    assert match_hardware(data.draw(in_any_case(brand + typed)), datasheets()) == name


@seeded
@given(st.lists(st.integers(0, 99), min_size=1, unique=True), st.sampled_from(["{}", "[{}]"]))
def test_devices_are_taken_out_of_the_arguments(numbers, form):
    typed = "devices=" + form.format(", ".join(map(str, numbers)))
    placement, rest = split_placement(["seed=1", typed, "label=devices"])
    assert (placement.devices, placement.slurm) == (",".join(map(str, numbers)), None)
    assert rest == ["seed=1", "label=devices"]


@seeded
@given(st.integers(1, 999))
def test_so_are_slurms_settings(gb):
    placement, rest = split_placement([f"hydra.launcher.mem_gb={gb}", "hydra/launcher=slurm"])
    assert (placement.slurm, rest) == ({"mem_gb": gb}, [])


@seeded
@given(
    st.sampled_from([(",", "."), ("\t", "."), (";", ",")]),
    st.sampled_from([("us", 1), ("ms", 1000)]),
    st.lists(st.tuples(st.integers(1, 10**6), st.integers(1, 10**7)), min_size=1, max_size=5),
)
def test_a_table_gives_the_times_that_were_written_in_it(locale, unit, rows):
    (delimiter, mark), (name, us_each) = locale, unit
    lines = [f"{m}{delimiter}{cents // 100}{mark}{cents % 100:02}" for m, cents in rows]
    found = parse_table("\n".join([f"m{delimiter}time_{name}", *lines]), "t")
    assert [each.shape for each in found] == [{"m": str(m)} for m, _ in rows]
    assert [each.time_us for each in found] == pytest.approx([c / 100 * us_each for _, c in rows])


@seeded
@given(near([*TORCH_NAMES, *TORCH_NAMES.values()]))
def test_any_text_is_a_dtype_or_is_refused(text):
    with contextlib.suppress(BadInput):
        assert parse_dtype(text) == parse_dtype(f" {text.upper()}") in TORCH_NAMES


@seeded
@given(near(list(datasheets())))
def test_any_text_is_a_card_or_is_refused(text):
    with contextlib.suppress(BadInput):
        name = match_hardware(text, datasheets())
        digits = [each for each in name.partition("_")[0] if each.isdigit()]
        assert "".join(digits) in "".join(filter(str.isdigit, text))


@seeded
@given(near(["devices=", "all", "0", ",", "hydra/launcher=slurm", "hydra.launcher.mem_gb=", "²"]))
def test_any_argument_is_a_placement_or_hydras_or_is_refused(text):
    with contextlib.suppress(BadInput):
        placement, rest = split_placement([text])
        assert [*placement.words, *rest] == [text] or placement.resume is not None


cells = st.sampled_from(['"', "", "1", "0,5", "1.678", "1e999", "-1", "time_ms", "bf16"])


@seeded
@given(st.sampled_from(",;\t"), st.lists(st.lists(cells | st.text("0123456789.,e "), max_size=4)))
def test_any_table_has_usable_times_or_is_refused(delimiter, rows):
    text = "\n".join(delimiter.join(row) for row in [["m", "time_ms", "dtype"], *rows])
    with contextlib.suppress(BadInput):
        assert all(0 < each.time_us < math.inf for each in parse_table(text, "t"))


def archive_of(members):
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", json.dumps({"format_version": 1, "files": hashes}))
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def read(data):
    Path("a.zip").write_bytes(data)
    return read_archive(Path("a.zip"))


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 255)), max_size=3), st.integers(0, 9)
)
def test_a_damaged_archive_is_whole_or_is_refused(changes, cut):
    sound = archive_of(
        {f"{RUN_ID}/run.json": json.dumps(RECORD).encode(), f"{RUN_ID}/artifacts/a": b"x"}
    )
    data = bytearray(sound)
    for at, value in changes:
        data[at % len(data)] = value
    expected = read(sound)
    assert [(e.run.name, e.files) for e in expected] == [("name", {"a": b"x"})]
    with contextlib.suppress(BadInput):
        assert read(data[: len(data) - cut * (cut > 7)]) == expected


@seeded
@given(st.sampled_from(list(RECORD)), values, near(["..", "/", "\\", "a", "\0"]))
def test_a_forged_archive_can_be_stored_or_is_refused(key, value, name):
    record = json.dumps(RECORD | {key: value}).encode()
    with contextlib.suppress(BadInput):
        [entry] = read(
            archive_of({f"{RUN_ID}/run.json": record, f"{RUN_ID}/artifacts/x{name}": b""})
        )
        assert json.loads(dump_run(entry.run))["run_id"] == RUN_ID
        assert all(Path(each).resolve().is_relative_to(Path.cwd()) for each in entry.files)
