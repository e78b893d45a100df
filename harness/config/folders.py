"""The folders that config choices come from: the built-in one, and the user's."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.config.schema import GROUPS
from harness.config.yaml_files import staged_text
from harness.core.datasheets import datasheets
from harness.system.errors import BadInput, unknown

_FOLDERS = (*GROUPS, "experiment")
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has conf/ inside the package, and a checkout has it beside the package.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def choices_in(*folders: Path) -> dict[str, list[str]]:
    choices = {
        group: [path.stem for folder in folders for path in sorted(folder.glob(f"{group}/*.yaml"))]
        for group in _FOLDERS
    }
    choices["hardware"] += datasheets()
    return choices


@contextlib.contextmanager
def staged(folder: Path | None) -> Iterator[Path]:
    """A clean copy of the user's folder. Hydra ignores `# @package` after a byte-order mark."""
    with tempfile.TemporaryDirectory(prefix="harness-conf-") as copy:
        if folder:
            _copy(folder.expanduser(), Path(copy))
        yield Path(copy)


def _copy(folder: Path, copy: Path) -> None:
    if not folder.is_dir():
        raise BadInput(f"--config-dir {folder} is not a folder.")
    files = [
        path
        for path in sorted(folder.glob("[!.]*/[!.]*"))
        if path.suffix.lower() in (".yaml", ".yml")
    ]
    if not any(path.parent.name in _FOLDERS for path in files):
        if files:
            raise unknown(f"group in {folder}:", files[0].parent.name, _FOLDERS)
        raise BadInput(f"{folder} holds no choices. Put them in folders such as task/ or sweep/.")
    taken = choices_in(BUILT_IN)
    for path in files:
        group = path.parent.name
        if group not in _FOLDERS:
            continue
        if path.stem in taken[group]:
            raise BadInput(f"{path} would never be read: {group}={path.stem} exists. Rename it.")
        taken[group].append(path.stem)
        (copy / group).mkdir(exist_ok=True)
        (copy / group / f"{path.stem}.yaml").write_text(staged_text(path), encoding="utf-8")
