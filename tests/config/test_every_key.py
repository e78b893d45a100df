"""No setting is dropped in silence."""

import random
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import harness
from harness.config.points import points_of
from harness.core.logged import request_params, request_tags
from harness.core.settings import fields, idle_settings, values_of
from harness.system.errors import BadInput

BASES = [
    [],
    ["hardware=h200", "incumbent=quick", "candidate=k.py", "gate.reference_us=5", "env.torch=2.12"],
]
# For the keys that do not take just any text.
WORDS = {
    "task.dtype": ["fp16"],
    "task.shapes": ["all"],
    "task.unit": ["bytes"],
    "cache": ["cold"],
    "preset": ["classic"],
    "env.torch": ["2.11"],
    "env.triton": ["3.6"],
    "hardware.tflops": ["{bf16:3}"],
    "incumbent.names": ["[eager]"],
    "incumbent.extra": ["{mine:a.py}"],
}


def other_value(field, now, rng):
    if field.key in WORDS:
        return rng.choice(WORDS[field.key])
    kinds, word = (field.kind, *typing.get_args(field.kind)), f"w{rng.randrange(999)}"
    if typing.get_origin(field.kind) in (dict, tuple):
        return f"{{{word}:3}}" if field.is_open else f"[{word}]"
    if bool in kinds:
        return str(not now)
    return word if str in kinds else str((now or 0) + rng.randint(1, 9))


@pytest.mark.parametrize("base", BASES)
@pytest.mark.slow
def test_each_setting_is_logged_refused_or_only_says_where(base):
    rng, before = random.Random(0), points_of(base)[0].request
    silent, refused = [], []
    for field in fields():
        value = other_value(field, values_of(before).get(field.key), rng)
        try:
            after = points_of([*base, f"{field.key}={value}"])[0].request
        except BadInput:
            refused.append(field.key)
            continue
        assert after != before, field.key
        if all(logged(after) == logged(before) for logged in (request_params, request_tags)):
            silent.append(field.key)
    assert silent == [field.key for field in fields() if field.meaning.only_where]
    assert len(refused) < len(fields()) / 4, refused


@pytest.mark.parametrize(
    ("idle", "beside"),
    [
        ("task.inputs={A:[4]}", "task.expr=A"),
        ("gate.tolerance=2", "candidate=k.py gate=incumbent"),
        ("candidate.factory=true", "candidate=k.py"),
        ("timer.calls=3", "timer=loop"),
        ("hardware.cache_mb=3", "hardware=b200"),
        ("env.index_url=file:///x", "env.packages=[a]"),
        ("cache=cold", "incumbent=compile"),
    ],
)
def test_a_key_that_has_no_effect_is_named(idle, beside):
    def said(*words):
        return idle_settings(points_of(["incumbent=eager", idle, *words])[0].request)

    assert [line.split()[0] for line in said()] == [idle.partition("=")[0]]
    assert not said(*beside.split())


def test_a_key_of_another_format_is_named(trial):
    tags = trial("task=gemm", "hardware=b200", "task.unit=bytes").tags
    assert tags["warnings"] == "task.unit has no effect on a task of this format."


def test_the_last_value_of_a_key_counts_in_whichever_form():
    [point] = points_of(["task.shape.m=1", "task.shape={m:2,n:2}", "task.shape.m=3"])
    assert point.request.task.shape == {"m": 3, "n": 2}


def test_text_in_yaml_stays_as_it_was_typed():
    Path("c/preset").mkdir(parents=True)
    lines = "label: &a 1.10", "experiment: no", "env: {torch: 2.10, vars: {A: 010, B: *a, C: on}}"
    Path("c/preset/p.yaml").write_text("\n".join([*lines, "incumbent: {names: [eager]}"]))
    request = points_of(["preset=p"], config_dir=Path("c"))[0].request
    assert (request.label, request.experiment, request.env.torch) == ("1.10", "no", "2.10")
    assert request.env.vars == {"A": "010", "B": "1.10", "C": "on"}
    assert request_params(request)["incumbent"] == "eager"


def test_the_python_interface_works_from_threads(cli):
    def floor_us(m):
        return harness.measure(task="gemm", hardware="b200", shape={"m": 8192 * m}).floor_us

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(floor_us, [1, 2, 3])) == pytest.approx(
            [2 * m * 8192**3 / 2250e6 for m in (1, 2, 3)]
        )


def test_a_closed_output_is_said_in_a_line(bare, monkeypatch):
    monkeypatch.setattr("sys.stdout", None)
    assert bare("tasks").refused("standard output is closed")
