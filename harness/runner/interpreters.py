"""Finds the interpreter that a request names, or builds it with uv and keeps it."""

import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness.core.request import Env
from harness.runner.versions import requirement, satisfies
from harness.system.errors import BadInput
from harness.system.locks import file_lock
from harness.system.observer import Observer

# These point at the main process's packages, and would give another interpreter its torch.
_MAIN_PROCESS_ONLY = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
# Torch warns without the first and compiles with the second. The third reads the GPU's clocks.
_BESIDE_TORCH = ("numpy", "setuptools", "nvidia-ml-py")
_INSPECT = """
import importlib.metadata as metadata, json, sys
versions = {}
for name in ("torch", "triton"):
    try:
        versions[name] = metadata.version(name)
    except metadata.PackageNotFoundError:
        pass
print(json.dumps({"versions": versions, "path": [entry for entry in sys.path if entry]}))
"""


def variables_for(python: str) -> dict[str, str]:
    withheld = () if python == sys.executable else _MAIN_PROCESS_ONLY
    return {name: text for name, text in os.environ.items() if name not in withheld}


def interpreter_for(env: Env, cache: Path, observer: Observer) -> str:
    """A build keeps the base interpreter's torch, unless another version is asked for."""
    base = env.python or sys.executable
    if not os.access(base, os.X_OK):
        raise BadInput(f"env.python: there is no program at {base}.")
    if not (env.pins or env.packages):
        return base
    found = _inspect(base)
    missing = {
        name: version
        for name, version in env.pins.items()
        if not satisfies(found["versions"].get(name), version)
    }
    if "torch" in missing and env.python and "torch" in found["versions"]:
        raise BadInput(
            f"env.torch is {env.torch}, but {base} has torch {found['versions']['torch']}. "
            "Leave out env.python to have that version installed."
        )
    if not (missing or env.packages):
        return base
    shared = None if "torch" in missing else found
    pins = env.pins if shared is None else missing
    # A wheel that was built again under its old name is another package.
    stamps = [Path(each).stat().st_mtime_ns for each in env.packages if Path(each).is_file()]
    key = json.dumps([base, shared, pins, env.packages, stamps, env.index_url])
    folder = cache / "environments" / hashlib.sha256(key.encode()).hexdigest()[:16]
    with file_lock(folder.with_suffix(".lock")):
        if not ((folder / "ready").exists() and (folder / "bin" / "python").exists()):
            wanted = [*(requirement(*pin) for pin in pins.items()), *env.packages]
            observer.step(f"installing {' '.join(wanted)}")
            try:
                _build(folder, base, wanted, env, shared)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
    return str(folder / "bin" / "python")


def _inspect(python: str) -> dict[str, Any]:
    try:
        done = subprocess.run(
            [python, "-c", _INSPECT], env=variables_for(python), capture_output=True, timeout=120
        )
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired) as error:
        raise BadInput(f"env.python: {python} is not a working Python interpreter.") from error


def _build(
    folder: Path, base: str, wanted: list[str], env: Env, shared: dict[str, Any] | None
) -> None:
    _uv(folder, wanted, "venv", "--clear", "--no-project", "--python", base, str(folder))
    options = ["--python", str(folder / "bin" / "python")]
    if env.index_url:
        options += ["--index", env.index_url]
    # uv splits the paths of these files at spaces, so they are named relative to the cache.
    if shared:
        (folder / "excludes.txt").write_text("torch\n" + ("" if env.triton else "triton\n"))
        options += ["--excludes", f"{folder.name}/excludes.txt"]
    if env.triton:
        (folder / "overrides.txt").write_text(requirement("triton", env.triton))
        options += ["--overrides", f"{folder.name}/overrides.txt"]
    # A folder is installed as a link, so that edits to it are never hidden by the cache.
    listed = [f"--editable={each}" if Path(each).is_dir() else each for each in wanted]
    _uv(folder, wanted, "pip", "install", *options, *listed, *(() if shared else _BESIDE_TORCH))
    if shared:
        lines = [f"import site; site.addsitedir({entry!a})\n" for entry in shared["path"]]
        [site_packages] = folder.glob("lib/python*/site-packages")
        (site_packages / "zz_base.pth").write_text("".join(lines))
    (folder / "ready").touch()


def _uv(folder: Path, wanted: list[str], *arguments: str) -> None:
    if importlib.util.find_spec("uv"):
        uv = [sys.executable, "-m", "uv"]
    elif not (uv := list(filter(None, [shutil.which("uv")]))):
        raise BadInput("building an environment needs uv. Install it, or use env.python.")
    command = [*uv, "--quiet", "--color=never", *arguments]
    done = subprocess.run(
        command, cwd=folder.parent, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    if done.returncode:
        said = " ".join(done.stderr.translate(dict.fromkeys(map(ord, "×╰─▶├│"))).split())
        raise BadInput(f"cannot build an environment with {' '.join(wanted)}: {said[:600]}")
