import os
from pathlib import Path

import pytest
import torch

from harness.engine.internals import inductor_options, require_inductor_options
from tests.kit import artifacts_of

pytestmark = pytest.mark.slow

BREAKS = """
def reference(x):
    y = x * 2
    torch._dynamo.graph_break()
    return y + 1
"""


def test_the_default_tries_every_incumbent_and_keeps_the_generated_code(cli):
    words = "task=rmsnorm", "task.shape.rows=16", "hardware=cpu", "timer.max_s=0.01", "--json"
    for _ in ("compiled afresh", "from the cache"):
        run = cli(*words).run
        names = "eager", "compile", "max_autotune", "library", "autocast"
        assert {run["tags"][f"{name}.status"] for name in names} == {"ok"}
        assert run["metrics"]["time_us"] == min(run["metrics"][f"{name}.time_us"] for name in names)
        assert "cpp_fused" in (artifacts_of(run) / "code/compile.py").read_text()


def test_a_graph_break_is_a_caveat(quick, task_file):
    tags = quick(*task_file(BREAKS), "incumbent=[compile,autocast]").run["tags"]
    assert (tags["compile.status"], tags["autocast.status"]) == ("ok", "skipped")
    assert "graph_break" in tags["caveats"]


def test_a_silent_fallback_to_eager_is_not_timed_as_compiled(quick, task_file):
    more = "reference = torch.compiler.disable(reference)\n"
    tags = quick(*task_file(more), "incumbent=[eager,compile]").run["tags"]
    assert tags["compile.status"] == "failed"
    assert "fell back to eager" in tags["compile.reason"]


def test_settings_have_caches_of_their_own_and_a_cold_one_is_thrown_away(quick, task_file):
    more = """
def library(x):
    from torch._inductor import config
    from torch._inductor.runtime.cache_dir_utils import cache_dir
    open("seen", "w").write(f"{config.max_fusion_size} {cache_dir()}")
    return x + x
"""

    def seen(*words):
        assert quick(*task_file(more), "incumbent=library", *words).status == 0
        return Path("seen").read_text().split()

    usual, tuned, cold = seen(), seen("env.inductor.max_fusion_size=7"), seen("cache=cold")
    assert seen() == usual
    assert tuned[0] == "7" != usual[0]
    assert len({usual[1], tuned[1], cold[1]}) == 3
    assert usual[1].startswith(os.environ["HARNESS_CACHE"])
    assert not Path(cold[1]).exists()


def test_an_unknown_inductor_option_is_refused(quick):
    assert quick("env.inductor.max_fusion_siz=7").refused("Did you mean max_fusion_size")


@pytest.mark.slow
def test_an_inductor_option_overrules_a_modes_own(trial, task_file):
    options = "env.inductor={coordinate_descent_tuning:false,force_disable_caches:false}"
    assert (
        trial(*task_file(), "incumbent=max_autotune", options).tags["max_autotune.status"] == "ok"
    )


@pytest.mark.slow
def test_a_compile_that_did_not_have_its_option_fails(trial, task_file, monkeypatch):
    plain = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: plain(f, options={"max_fusion_size": 3}))
    tags = trial(*task_file(), "incumbent=compile", "env.inductor.max_fusion_size=5").tags
    assert "max_fusion_size is 5, but it was compiled with 3" in tags["compile.reason"]


def test_an_alias_is_an_inductor_option():
    require_inductor_options({"force_disable_caches": True})
    with inductor_options({"force_disable_caches": True}):
        assert torch.compiler.config.force_disable_caches
