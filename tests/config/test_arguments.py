"""What a person types is taken as it was meant, or refused."""

from pathlib import Path

import pytest

from harness.config.folders import BUILT_IN
from harness.config.points import overridden, points_of
from harness.engine.tasks.catalogue import catalogue_names
from harness.system.errors import BadInput
from tests.inline import spec_from


def one(*arguments, config_dir=None):
    [point] = points_of(arguments, config_dir=config_dir)
    return point.request


def many(*arguments):
    return [point.request for point in points_of(arguments, multirun=True)]


def test_text_that_looks_like_a_number_stays_text():
    request = one("env.torch=2.10", "label=12e34567", "env.vars.X=010", "experiment=1.50")
    assert (request.env.torch, request.label, request.experiment) == ("2.10", "12e34567", "1.50")
    assert request.env.vars == {"X": "010"}
    assert [each.env.torch for each in many("env.torch=2.10,2.9.1")] == ["2.10", "2.9.1"]


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("range(1,3)", ["1", "2"]),
        ("int(choice(1.5,2.5))", ["1", "2"]),
        ("sort(b,'a, c')", ["a, c", "b"]),
        ("tag(mine,choice(x,y))", ["x", "y"]),
        (r"a\,b,1.10", ["a,b", "1.10"]),
        ("range(small)", ["range(small)"]),
        ("'range(1,3)'", ["range(1,3)"]),
    ],
)
def test_hydras_functions_sweep_over_text(typed, values):
    assert [each.env.vars["X"] for each in many(f"env.vars.X={typed}")] == values


def test_hydras_functions_sweep_over_a_group():
    assert [each.task.name for each in many("task=sort(softmax,gemm)")] == ["gemm", "softmax"]
    assert {each.task.name for each in many("task=shuffle(softmax,gemm)")} == {"gemm", "softmax"}


def test_hydras_functions_do_not_make_a_number_of_a_version():
    with pytest.raises(BadInput, match=r"reads 2\.10 as 2\.1\."):
        many("env.torch=sort(2.9,2.10)")
    assert [each.env.torch for each in many("env.torch=sort('2.9','2.10')")] == ["2.10", "2.9"]


def test_an_interval_of_text_needs_a_sweeper():
    with pytest.raises(BadInput, match="has no list of values"):
        many("label=interval(1,3)")


def test_a_list_of_incumbents_is_one_run_with_all_of_them():
    assert one("incumbent=[eager,library]").incumbent.names == ("eager", "library")
    swept = many("incumbent=[eager,library],compile")
    assert [each.incumbent.names for each in swept] == [("eager", "library"), ("compile",)]


def test_a_named_sweep_needs_no_flag_and_takes_overrides():
    points = points_of(["sweep=llama3_8b_decode", "task=gemm", "task.dtype=FP16"])
    assert [point.request.task.shape["n"] for point in points] == [6144, 4096, 28672, 4096, 128256]
    assert {point.request.task.dtype for point in points} == {"fp16"}


@pytest.mark.parametrize("sweep", sorted(path.stem for path in BUILT_IN.glob("sweep/*.yaml")))
@pytest.mark.slow
def test_every_built_in_sweep_can_be_sized(sweep):
    points = points_of([f"sweep={sweep}", "hardware=mi355x"])
    assert len(points) >= (BUILT_IN / f"sweep/{sweep}.yaml").read_text().count("  - ") > 0
    assert all(spec_from(point.request, Path()).work.bytes for point in points)


@pytest.mark.slow
def test_the_catalogues_sweep_has_each_built_in_task_once_and_no_users():
    Path("conf/task").mkdir(parents=True)
    Path("conf/task/mine.yaml").write_text("path: mine.py")
    points = points_of(["sweep=catalogue"], config_dir=Path("conf"))
    assert sorted(point.request.task.name for point in points) == catalogue_names()


@pytest.mark.parametrize("pattern", ["glob(kernels/*.py)", "kernels/*.py"])
def test_patterns_sweep_over_files(pattern):
    Path("kernels").mkdir()
    for name in "ba":
        Path(f"kernels/{name}.py").touch()
    assert [each.task.name for each in many("task=file", f"task.path={pattern}")] == ["a", "b"]


def test_new_keys_of_open_sections_need_no_plus():
    request = one("task=file", "task.path=a.py", "task.shape.rows=4", "env.inductor.triton.x=true")
    assert (request.task.shape, request.env.inductor) == ({"rows": 4}, {"triton.x": True})


@pytest.mark.parametrize("path", ["tâches/a (1).py", "it's, here.py", "a=b [c].py", "a\\b.py"])
def test_paths_need_no_inner_quotes(path):
    assert one("task=file", f"task.path={path}").task.path == str(Path(path).absolute())


def test_requirements_need_no_inner_quotes():
    packages = one("env.packages=[flash-attn==2.8.3,numpy>=1,<3,./local]").env.packages
    assert packages == ("flash-attn==2.8.3", "numpy>=1,<3", str(Path("local").absolute()))


def test_one_dimension_can_follow_another():
    swept = many("task=gemm", "task.shape.m=range(8,17,8)", "task.shape.n=${task.shape.m}")
    assert [each.task.shape for each in swept] == [{"m": 8, "n": 8}, {"m": 16, "n": 16}]


def test_flags_may_stand_between_overrides(bare):
    printed = bare("task=gemm", "-m", "task.shape.m=1,2", "--cfg", "hardware=H100-SXM", "--json")
    assert [(r["task"]["shape"]["m"], r["hardware"]["name"]) for r in printed.lines] == [
        (1, "h100_sxm"),
        (2, "h100_sxm"),
    ]


def test_the_classic_preset():
    request = one("preset=classic")
    assert (request.timer.name, request.seed) == ("best_of", 7)
    assert request.incumbent.names == ("eager", "max_autotune_graphs")
    assert request.hardware.memory_gbps == pytest.approx(4800 * 1.073741824)
    assert one("preset=classic", "timer=loop").timer.name == "loop"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("task=rmsnrom", "Did you mean rmsnorm"),
        ("task.dtyp=fp16", "Did you mean task.dtype"),
        ("dtype=fp16", "Did you mean task.dtype"),
        ("shape.m=4", "Did you mean task.shape.m"),
        ("task.dtype=bf17", "Did you mean bf16"),
        ("hardware=b2000", "Did you mean b200"),
        ("task.shape.rows=1,2", "Add -m"),
        ("task=file", "task.path is required"),
        ("task.path=nothing/*.py", "matches nothing"),
        ("seed=1.5", "seed"),
        ("timeout_s=nan", "timeout_s must be a finite number"),
        ("repeats=0", "repeats must be"),
        ("env.torch=latest", "must be a version"),
        ("env.index_url=https://me:secret@example.invalid/", "credentials"),
        ("~label", "cannot be removed"),
        ("gemm", "Did you mean task=gemm"),
    ],
)
def test_refusals_name_the_cause(argument, message):
    with pytest.raises(BadInput, match=message):
        one(argument)


def test_a_peak_in_quotes_is_a_number_and_a_blank_one_is_left_out():
    Path("conf/hardware").mkdir(parents=True)
    Path("conf/hardware/lab.yaml").write_text('memory_gbps: "7"\ntflops: {fp32: "38.7", bf16: }\n')
    [point] = points_of(["hardware=lab"], config_dir=Path("conf"))
    assert point.request.hardware.tflops == {"fp32": 38.7}


@pytest.mark.parametrize("peak", ["fast", "true", "[1]"])
def test_a_peak_that_is_no_number_is_refused(bare, peak):
    assert bare("hardware=b200", f"hardware.tflops.bf16={peak}").refused("bf16 must be a number")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_choices_read_the_same_however_they_were_saved(encoding):
    texts = {
        "preset/mine.yaml": "# Mine.\n# @package _global_\nseed: 11\nlabel: größe\n",
        "hardware/lab.yaml": "memory_gbps: 1e3\ntflops: {bf16: 100}\n",
        "sweep/pair.yml": "points:\n  - task=gemm task.shape.m=1,2\n",
    }
    for name, text in texts.items():
        Path("my conf", name).parent.mkdir(parents=True)
        Path("my conf", name).write_text(text, encoding=encoding, newline="\r\n")
    points = points_of(["preset=mine", "hardware=lab", "sweep=pair"], config_dir=Path("my conf"))
    assert [point.request.task.shape for point in points] == [{"m": 1}, {"m": 2}]
    request = points[0].request
    assert (request.seed, request.label, request.hardware.memory_gbps) == (11, "größe", 1000)


def test_a_users_file_keeps_its_meaning_when_a_release_adds_its_name():
    texts = {"hardware/rtx3090": "memory_gbps: 7\ntflops: {fp32: 1}", "task/moe": "path: mine.py"}
    for name, text in texts.items():
        Path("conf", name).parent.mkdir(parents=True)
        Path(f"conf/{name}.yaml").write_text(text)
    [point] = points_of(["task=moe", "hardware=rtx3090"], config_dir=Path("conf"))
    assert (point.request.task.name, point.request.hardware.memory_gbps) == ("mine", 7)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("task/gemm.yaml", "name: gemm", "would never be read"),
        ("env/old.yaml", "vars: {A: [1]}", "Put its value in quotes"),
        ("preset/p.yaml", "seed: 010", "line 1: YAML reads 010 as another number"),
        ("preset/p.yaml", "repeats: 5\nrepeats: 2", "line 2 gives repeats a second time"),
        ("preset/p.yaml", "env: &a\n  inductor: *a", "holds itself"),
        ("preset/p.yaml", "seed: 2026-13-45", "is not YAML"),
        pytest.param("preset/p.yaml", "a: " + "[" * 900 + "]" * 900, "too deeply", id="deep"),
        ("env/old.yaml", "torch: [", "line 1 is not YAML"),
        ("env/old.yaml", "tocrh: '2.10'", "tocrh"),
    ],
)
def test_a_users_file_that_would_be_misread_is_refused(name, text, message):
    Path("conf", name).parent.mkdir(parents=True)
    Path("conf", name).write_text(text)
    with pytest.raises(BadInput, match=message):
        one("env=old", config_dir=Path("conf"))


def test_overriding_a_stored_request_changes_only_what_was_typed():
    stored = one("task=gemm", "task.shape={m:1,n:2}", "seed=3", "env.vars.A=1", "timer=loop")
    request, _ = overridden(stored, ["task.shape.m=9", "env.vars.B=2", "incumbent=eager"])
    assert (request.task.shape, request.env.vars) == ({"m": 9, "n": 2}, {"A": "1", "B": "2"})
    assert (request.seed, request.timer.name, request.incumbent.names) == (3, "loop", ("eager",))
