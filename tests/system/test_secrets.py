import zipfile
from pathlib import Path

import pytest

from harness.system.files import files_in
from harness.system.secrets import without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at postgresql://me:hunter2@db/runs now", "at postgresql://db/runs now"),
        ("http://db/?a=1&token=hunter2&b=2", "http://db/?a=1&token=***&b=2"),
        ("env.vars.HF_TOKEN=hunter2 env.vars.X=1", "env.vars.HF_TOKEN=*** env.vars.X=1"),
    ],
)
def test_a_secret_is_taken_out_and_the_rest_stays(text, shown):
    assert without_secrets(text) == shown


@pytest.mark.slow
@pytest.mark.parametrize(
    "word",
    [
        "env.vars={},{HF_TOKEN:sekret888}",
        "env.vars={},{A:1, my_password: 'two, sekret888'}",
        "env.vars={},{OTHER:hf_sekret999}",
        "label=a,hf_sekret999",
        "env.index_url=file:///a,https://x/?token=sekret888",
        "hydra.launcher.setup=export MY_TOKEN=sekret888",
        "task.path=good.py,has_it.py,prints_it.py",
    ],
)
def test_no_secret_is_stored(quick, task_file, monkeypatch, word):
    monkeypatch.setenv("HF_TOKEN", "hf_sekret999")
    task_file("key = 'hf_sekret999'\n", "has_it.py")
    task_file("def reference(x): raise ValueError(os.environ['HF_TOKEN'])\n", "prints_it.py")
    launcher = ["hydra/launcher=slurm"] if word.startswith("hydra") else []
    done = quick("-m", *task_file(name="good.py"), *launcher, word)
    assert "credential" in done.out + done.err
    stored = b"".join(files_in(Path(".harness")).values())
    assert b"sekret" not in stored + done.out.encode()


@pytest.mark.slow
def test_an_export_leaves_out_a_token_that_was_stored_before_it_was_known(cli, monkeypatch):
    cli("hardware=b200", "label=hf_sekret999")
    monkeypatch.setenv("HF_TOKEN", "hf_sekret999")
    cli("export", "runs.zip")
    with zipfile.ZipFile("runs.zip") as archive:
        assert not any(b"sekret" in archive.read(name) for name in archive.namelist())
    assert cli("import", "runs.zip").status == 0
