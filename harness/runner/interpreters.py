"""Finds the interpreter that a request names, or builds it with uv and keeps it."""

import functools
import hashlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.core.device import BUILT_MARK
from harness.core.request import Env
from harness.runner.versions import is_met, name_in, requirement
from harness.system.errors import BadInput
from harness.system.files import replacing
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
    """Returns the path of the interpreter for `env`, which is built first if need be.

    A build keeps the base interpreter's torch, unless another one is asked for.
    """
    base = env.python or sys.executable
    if not os.access(base, os.X_OK):
        raise BadInput(f"env.python: there is no program at {base}.")
    if not (env.pins or env.packages):
        return base
    inspected = _inspect(base)
    asked = [*(requirement(*pin) for pin in env.pins.items()), *env.packages]
    wanted = [each for each in asked if not _is_at_hand(each, inspected, env, observer)]
    lacks_pin = env.torch and requirement("torch", env.torch) in wanted
    if lacks_pin and env.python and "torch" in inspected["versions"]:
        raise BadInput(
            f"env.torch is {env.torch}, but {base} has torch {inspected['versions']['torch']}. "
            "Leave out env.python to have that version installed."
        )
    if not wanted:
        return base
    # Another torch brings its own Triton, so the one at hand counts for nothing then.
    if any(name_in(each) == "torch" for each in wanted):
        wanted = asked
    # A wheel that was built again under its old name is another package.
    stamps = [Path(each).stat().st_mtime_ns for each in env.packages if Path(each).is_file()]
    key = json.dumps([base, inspected, wanted, env.triton, stamps, env.index_url, env.constraints])
    newest = cache / "environments" / hashlib.sha256(key.encode()).hexdigest()[:16]
    with file_lock(newest.with_suffix(".lock")):
        if env.renew or not (newest / "bin" / "python").exists():
            # In a folder of its own, since another run may still be using the one before.
            folder = newest.with_name(f"{newest.name}-{uuid.uuid4().hex[:8]}")
            observer.step(f"installing {' '.join(wanted)}")
            try:
                _build(folder, base, wanted, env, inspected)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            with replacing(newest) as link:
                link.symlink_to(folder.name)
    return str(newest.resolve() / "bin" / "python")


def _is_at_hand(wanted: str, inspected: dict[str, Any], env: Env, observer: Observer) -> bool:
    """Says whether the base interpreter already meets a requirement.

    Only torch and Triton are worth looking for, since they are large.
    """
    version = inspected["versions"].get(name_in(wanted))
    if not (version and is_met(wanted, version)):
        return False
    if not env.index_url:
        return True
    offered = _offered(wanted, env.index_url, env.python or sys.executable, observer)
    return offered in (None, version)


@functools.cache
def _offered(wanted: str, index: str, python: str, observer: Observer) -> str | None:
    """Returns the version that the index itself has, whose build may not be the one at hand."""
    options = "--no-deps", "--no-header", "--default-index", index, "--python", python
    done = _uv(Path.cwd(), "pip", "compile", "-", *options, given=wanted)
    if pinned := re.match(r"[\w.-]+==(\S+)", done.stdout):
        return pinned[1]
    observer.warn(f"env.index_url offers no {wanted}, so the one at hand is used.")
    return None


def _inspect(python: str) -> dict[str, Any]:
    try:
        done = subprocess.run(
            [python, "-c", _INSPECT], env=variables_for(python), capture_output=True, timeout=120
        )
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired) as error:
        raise BadInput(f"env.python: {python} is not a working Python interpreter.") from error


def _build(folder: Path, base: str, wanted: list[str], env: Env, inspected: dict[str, Any]) -> None:
    def run(*arguments: str) -> None:
        # uv splits the paths of its files at spaces, so they are named relative to the cache.
        if (done := _uv(folder.parent, *arguments)).returncode:
            said = " ".join(done.stderr.translate(dict.fromkeys(map(ord, "×╰─▶├│"))).split())
            raise BadInput(f"cannot build an environment with {' '.join(wanted)}: {said[:600]}")

    def listing(option: str, lines: Iterable[str]) -> list[str]:
        (folder / f"{option}.txt").write_text("\n".join(lines))
        return [f"--{option}", f"{folder.name}/{option}.txt"]

    run("venv", "--no-project", "--python", base, str(folder))
    [site_packages] = folder.glob("lib/python*/site-packages")
    install = ["pip", "install", "--python", str(folder / "bin" / "python")]
    install += ["--index", env.index_url] if env.index_url else []
    install += ["--refresh"] if env.renew else []
    install += listing("constraints", env.constraints) if env.constraints else []
    # A folder is installed as a link, so that edits to it are never hidden by the cache.
    install += [f"--editable={each}" if _is_folder(each) else each for each in wanted]
    # First what was asked for, whatever it turns out to be. Excluding a name would drop it too.
    run(*install, "--no-deps")
    if any(site_packages.glob("torch-*.dist-info")):
        pinned = listing("overrides", [requirement("triton", env.triton)]) if env.triton else []
        run(*install, *pinned, *_BESIDE_TORCH)
    else:
        if fitting := _fitting_torchvision(inspected["versions"].get("torch", ""), wanted, env):
            install += listing("constraint", [fitting])
        run(*install, *listing("excludes", inspected["versions"] or ["torch"]))
        lines = [f"import site; site.addsitedir({entry!a})\n" for entry in inspected["path"]]
        (site_packages / "zz_base.pth").write_text("".join(lines))
    (folder / BUILT_MARK).write_text(time.strftime("%Y-%m-%d"))


def _fitting_torchvision(torch: str, wanted: list[str], env: Env) -> str | None:
    """Returns the one release of torchvision that works with this torch, unless one is named.

    uv cannot find it, since the torch at hand is left out of what it resolves.
    """
    is_named = "torchvision" in map(name_in, (*wanted, *env.constraints))
    numbers = re.match(r"2\.(\d+)\.(\d+)(\+|$)", torch)
    return (
        f"torchvision==0.{int(numbers[1]) + 15}.{numbers[2]}" if numbers and not is_named else None
    )


def _is_folder(wanted: str) -> bool:
    """Says whether a requirement is a local folder. A bare name is never a path."""
    return Path(wanted).is_absolute() and Path(wanted).is_dir()


def _uv(folder: Path, *arguments: str, given: str = "") -> "subprocess.CompletedProcess[str]":
    if importlib.util.find_spec("uv"):
        uv = [sys.executable, "-m", "uv"]
    elif not (uv := list(filter(None, [shutil.which("uv")]))):
        raise BadInput("building an environment needs uv. Install it, or use env.python.")
    command = [*uv, "--quiet", "--color=never", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, input=given)
