from pathlib import Path

import pytest
import torch

from harness.engine.tasks.task import Task
from tests.kit import ROOT, TASK, artifacts_of


def test_the_example_runs(trial):
    path = ROOT / "examples/layernorm.py"
    run = trial("task=file", f"task.path={path}", "task.shape.rows=8", "incumbent=library")
    assert (run.params["task"], run.tags["status"]) == ("layernorm", "ok")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(trial, task_file, encoding):
    clean = trial(*task_file("# größe\n"))
    path = Path("tâches (1)/mine.py")
    path.parent.mkdir()
    path.write_text(TASK + "# größe\n", encoding=encoding, newline="\r\n")
    saved = trial("task=file", f"task.path={path}")
    assert saved.params["task.sha256"] == clean.params["task.sha256"]
    assert saved.metrics["bytes"] == 2 * 1024 * 4


def test_sibling_modules_are_imported_and_stored(quick, task_file):
    Path("sizes.py").write_text("N = 96\n")
    run = quick(*task_file('from sizes import N\nSHAPE = {"n": N}\n')).run
    assert run["params"]["shape.n"] == "96"
    assert (artifacts_of(run) / "sources/sizes.py").read_text() == "N = 96\n"
    assert not Path("__pycache__").exists()


def test_what_a_task_prints_stays_out_of_the_json(quick, task_file):
    done = quick(*task_file('print("hello \\x1b[2J")\nos.system("echo there")\n'))
    assert done.run["tags"]["status"] == "ok"
    assert "hello \\x1b[2J\nthere" in done.err


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("def (:\n", ["mine.py, line 10", "SyntaxError"]),
        ("import no_such_module\n", ["mine.py, line 10", "no_such_module"]),
        ("raise SystemExit(0)\n", ["mine.py, line 10", "SystemExit"]),
        ("del reference\n", ["mine.py", "reference"]),
        ("def work(n, *, dtype): return {'flops': n}\n", ["'flops'", "matrix_flops"]),
        ("def work(n, *, dtype): return {'bytes': float('nan')}\n", ["bytes", "finite"]),
        ("def make_inputs(n): pass\n", ["mine.py", "dtype"]),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused(quick, task_file, more, words):
    done = quick(*task_file(more))
    assert done.refused(*words), done.err


def test_an_empty_input_holds_nothing_from_before():
    def make_inputs(*, dtype, device):
        torch.ones(4096)
        return torch.empty(4096), torch.ones(4096).new_empty(4096)

    made = Task({}, make_inputs, print).inputs({}, "fp32", torch.device("cpu"), 0)
    assert not any(each.any() for each in made)
