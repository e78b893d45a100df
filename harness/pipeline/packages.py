"""Writes a package into a folder, without harm to any file that a person wrote or edited."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from harness.system.errors import BadInput
from harness.system.files import read_text, write_atomically

ENTRY = "__init__.py"
_RECORD = "written.json"  # the SHA-256 of each file, as it was written


def require_importable(out: Path) -> None:
    if not out.name.isidentifier():
        raise BadInput(f"--out {out.name} is no name that Python could import.")


def require_free(out: Path, texts: Mapping[str, str], earlier: Mapping[str, bytes]) -> None:
    """Raises BadInput if writing these files would replace one that is not as `apply` left it.

    `earlier` has the files of a package that has no record of its own.
    """
    require_importable(out)
    written = _written(out, earlier)
    if out.is_file() or (out.is_dir() and any(out.iterdir()) and not written):
        raise BadInput(
            f"{out} exists, and apply has no record of writing it. Choose another --out."
        )
    for name, text in texts.items():
        path, harmless = out / name, (written.get(name), _digest(text.encode()))
        if path.is_symlink() or (path.exists() and _digest_of(path) not in harmless):
            how = "has been edited" if name in written else "was not written by apply"
            raise BadInput(
                f"{path} {how}, and would be replaced. Move it, or choose another --out."
            )


def write_package(out: Path, texts: Mapping[str, str], earlier: Mapping[str, bytes]) -> None:
    """Writes the files, and deletes those of an earlier package that nobody has touched."""
    require_free(out, texts, earlier)
    written = _written(out, earlier)
    for name, text in texts.items():
        write_atomically(out / name, text)
    for name in written.keys() - texts.keys():
        if (out / name).resolve().is_relative_to(out.resolve()) and _digest_of(
            out / name
        ) == written[name]:
            (out / name).unlink()
    digests = {name: _digest_of(out / name) for name in sorted(texts)}
    write_atomically(out / _RECORD, json.dumps(digests, indent=1) + "\n")


def _written(out: Path, earlier: Mapping[str, bytes]) -> dict[str, str]:
    if not (out / _RECORD).is_file():
        return {name: _digest(data) for name, data in earlier.items()}
    try:
        return dict(json.loads(read_text(out / _RECORD)))
    except (ValueError, TypeError) as error:
        raise BadInput(
            f"{out / _RECORD} is not as apply wrote it. Choose another --out."
        ) from error


def _digest_of(path: Path) -> str:
    return _digest(path.read_bytes()) if path.is_file() else ""


def _digest(data: bytes) -> str:
    # Git may have changed the ends of lines.
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()
