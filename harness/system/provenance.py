"""Which harness this is."""

import contextlib
import functools
import importlib.metadata
import json
import os
import subprocess
from pathlib import Path

VERSION = "0.2.0"

_ROOT = Path(__file__).resolve().parents[2]


def harness_tags() -> dict[str, str]:
    tags = {"harness.version": VERSION, "harness.commit": _commit()}
    return {name: text for name, text in tags.items() if text}


@functools.cache
def _commit() -> str | None:
    # A package that merely lies inside someone's repository is no checkout of the harness.
    is_checkout = (_ROOT / ".git").exists() and (_ROOT / "conf").is_dir()
    with contextlib.suppress(OSError, ValueError, KeyError, subprocess.SubprocessError):
        return _of_checkout() if is_checkout else _of_installation()
    return None


def git_state(folder: Path) -> tuple[str | None, str | None]:
    """Returns the commit and the branch, where there are any."""
    try:
        commit, branch = _git(folder, "rev-parse", "HEAD", "--abbrev-ref", "HEAD").split()
    except (OSError, ValueError, subprocess.SubprocessError):
        return None, None
    return commit, None if branch == "HEAD" else branch


def _git(folder: Path, *arguments: str) -> str:
    # Under a hook or `git bisect run`, these would point at another repository.
    variables = {name: text for name, text in os.environ.items() if name[:4] != "GIT_"}
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    done = subprocess.run(command, capture_output=True, check=True, timeout=10, env=variables)
    return done.stdout.decode().strip()


def _of_checkout() -> str:
    commit = _git(_ROOT, "rev-parse", "HEAD")
    return f"{commit}+edited" if _git(_ROOT, "status", "--porcelain", "harness", "conf") else commit


def _of_installation() -> str | None:
    """Returns the commit that pip records for a package that came from git."""
    for package in importlib.metadata.distributions(name="headroom-harness", path=[str(_ROOT)]):
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        return str(origin["vcs_info"]["commit_id"])
    return None
