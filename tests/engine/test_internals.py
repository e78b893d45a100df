"""torch's private names stand in one module, and a run outlives the loss of one."""

import ast

import pytest

from tests.kit import ROOT, artifacts_of

ENGINE = ROOT / "harness/engine"
OURS = "self", "super()", "os"
OF_NAMED_TUPLES = ("_replace",)
# Torch's own code keeps the module that it has. Whoever asks for it now finds no such name.
HIDES = """
import importlib, sys, types
def hide(module, name):
    real = importlib.import_module(module)
    class Renamed(types.ModuleType):
        def __getattr__(self, key):
            if key == name and sys._getframe(1).f_globals["__name__"] == "pkgutil":
                raise AttributeError(key)
            return getattr(real, key)
    sys.modules[module] = Renamed(module)
"""


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in OURS:
            if node.attr.startswith("_") and not node.attr.endswith(("__", *OF_NAMED_TUPLES)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            said = ast.unparse(node)
            if said.split()[1].startswith("torch") and ("._" in said or " _" in said):
                yield said


def test_no_other_module_uses_one():
    # A built-in task is a task file as a user would write it, and copied code runs without us.
    paths = [
        path for path in ENGINE.rglob("*.py") if path.parent.name not in ("catalogue", "standalone")
    ]
    users = {path.name: found for path in paths if (found := list(private_names(path)))}
    assert users.pop("internals.py")
    assert users == {"_tvm.py": ["tvm.base._RUNTIME_ONLY"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name", "loss", "keeps_code", "keeps_bytes"),
    [
        ("torch._inductor.graph", "GraphLowering", "generated code is not kept", False, False),
        ("torch._inductor.metrics", "num_bytes_accessed", "traffic", True, False),
        ("torch._dynamo.utils", "counters", "graph breaks go unnoticed", True, True),
    ],
)
def test_a_compiled_incumbent_loses_only_the_detail(
    quick, task_file, module, name, loss, keeps_code, keeps_bytes
):
    task = task_file(f"{HIDES}hide({module!r}, {name!r})")
    # A size of its own, since what was not counted is missing from the cache too.
    run = quick(*task, f"task.shape.n={len(name)}", "incumbent=compile").run
    assert run["tags"]["compile.status"] == "ok", run["tags"]
    assert f"has no {module}.{name}" in run["tags"]["warnings"]
    assert loss in run["tags"]["warnings"]
    code = artifacts_of(run) / "code/compile.py"
    assert (code.exists(), "compile.bytes" in run["metrics"]) == (keeps_code, keeps_bytes)
