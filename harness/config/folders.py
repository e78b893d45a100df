"""The folders that config choices come from: the built-in one, and the user's."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from harness.config.schema import GROUPS
from harness.core.datasheets import datasheets
from harness.system.errors import BadInput, unknown
from harness.system.files import read_text

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has conf/ inside the package, and a checkout has it beside the package.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def choices_in(*folders: Path) -> dict[str, list[str]]:
    choices = {
        group: [path.stem for folder in folders for path in sorted(folder.glob(f"{group}/*.yaml"))]
        for group in GROUPS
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
    if not any(path.parent.name in GROUPS for path in files):
        if files:
            raise unknown(f"group in {folder}:", files[0].parent.name, GROUPS)
        raise BadInput(f"{folder} holds no choices. Put them in folders such as task/ or sweep/.")
    taken = choices_in(BUILT_IN)
    for path in files:
        group = path.parent.name
        if group not in GROUPS:
            continue
        if path.stem in taken[group]:
            raise BadInput(f"{path} would never be read: {group}={path.stem} exists. Rename it.")
        taken[group].append(path.stem)
        (copy / group).mkdir(exist_ok=True)
        (copy / group / f"{path.stem}.yaml").write_text(_yaml_text(path), encoding="utf-8")


def _yaml_text(path: Path) -> str:
    text = read_text(path)
    try:
        data = yaml.safe_load(text)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise BadInput(f"{where} is not YAML: {problem}.") from error
    if not isinstance(data, dict):
        raise BadInput(f"{path} must hold keys and their values.")
    # Hydra reads this line only above every other comment, and a preset is useless without it.
    if package := re.search(r"^#\s*@package\s+\S+", text, re.MULTILINE):
        return f"{package[0]}\n{text}"
    return f"# @package _global_\n{text}" if path.parent.name == "preset" else text
