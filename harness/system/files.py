"""Reading files as people save them, and writing those that processes share."""

import contextlib
import importlib.util
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from harness.system.errors import BadInput
from harness.system.limits import require_small


def read_text(path: Path, otherwise: str | None = None) -> str:
    """Returns a file's text, without the byte-order mark or line endings that it was saved with.

    It is UTF-8 unless a byte-order mark or a `# coding:` line names another encoding. `otherwise`
    is the encoding to assume for a file that is not valid.
    """
    require_small(path)
    try:
        data = path.read_bytes()
        if data.startswith((b"\xff\xfe", b"\xfe\xff")):
            data = data.decode("utf-16").encode()
        return importlib.util.decode_source(data)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from error
    except (SyntaxError, UnicodeDecodeError) as error:
        if otherwise:
            return "\n".join(data.decode(otherwise, errors="replace").splitlines())
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def files_in(folder: Path) -> dict[str, bytes]:
    """Returns the contents of a folder's files, by their paths relative to it."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write. A reader sees the old file or the new, whenever we are killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, text: str | bytes, durable: bool = True) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(text if isinstance(text, bytes) else text.encode(errors="backslashreplace"))
        if durable:
            file.flush()
            os.fsync(file.fileno())


def task_name(path: Path) -> str:
    """Returns a task's name: its file's, without the extension.

    Where all files of its format share a name, it is its folder's.
    """
    if path.name in ("verify_env.py", "definition.json", "task.yml"):
        return (path.parents[1] if path.parent.name == "tests" else path.parent).name
    return path.name if path.is_dir() else path.stem


def absolute(path: str | Path) -> Path:
    """Returns the absolute path, without `~` or `..`.

    Links stay as they are, since they are how people name things.
    """
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
