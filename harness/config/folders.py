"""The folders that config choices come from: the built-in one, and the user's."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.config.schema import GROUPS
from harness.config.yaml_files import staged_text
from harness.core.datasheets import datasheets
from harness.system.errors import BadInput, unknown

_FOLDERS = (*GROUPS, "experiment")
# A user's file cannot have these names. It takes the place of any other built-in choice, since
# it may be older than that choice. So this list never grows.
_RESERVED = {
    "candidate": "challenger none",
    "env": "coordinate_descent default",
    "gate": "incumbent none tirx_gemm_b200",
    "hardware": (
        "a10 a100_pcie_40gb a100_pcie_80gb a100_sxm_40gb a100_sxm_80gb auto b200 cpu h100_nvl "
        "h100_pcie h100_sxm h200 h200_classic h200_nvl l4 l40s mi300x mi355x rtx4090 rtx5090 t4"
    ),
    "incumbent": (
        "all autocast classic compile eager library max_autotune max_autotune_graphs none quick"
    ),
    "preset": "classic",
    "sweep": (
        "catalogue llama3_70b_decode llama3_70b_prefill llama3_8b_decode llama3_8b_prefill "
        "qwen2_5_7b_decode qwen2_5_7b_prefill"
    ),
    "task": (
        "add_rmsnorm attention batched_gemm cross_entropy decode_attention embedding expr file "
        "gemm gemm_epilogue gemm_fp8 gemm_int8 grouped_gemm layernorm linear_cross_entropy "
        "mla_decode rmsnorm rope softmax swiglu topk"
    ),
    "timer": "best_of events loop trace",
}
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has conf/ inside the package, and a checkout has it beside the package.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def choices_in(*folders: Path) -> dict[str, list[str]]:
    choices = {
        group: [path.stem for folder in folders for path in sorted(folder.glob(f"{group}/*.yaml"))]
        for group in _FOLDERS
    }
    choices["hardware"] += datasheets()
    return {group: list(dict.fromkeys(names)) for group, names in choices.items()}


@contextlib.contextmanager
def staged(folder: Path | None) -> Iterator[Path]:
    """Yields a clean copy of the user's folder.

    Hydra ignores `# @package` after a byte-order mark.
    """
    with tempfile.TemporaryDirectory(prefix="harness-conf-") as copy:
        if folder:
            shutil.copy(BUILT_IN / "config.yaml", copy)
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
    taken = {group: _RESERVED.get(group, "").split() for group in _FOLDERS}
    for path in files:
        group = path.parent.name
        if group not in _FOLDERS:
            continue
        if path.stem in taken[group]:
            raise BadInput(f"{path} would never be read: {group}={path.stem} exists. Rename it.")
        taken[group].append(path.stem)
        (copy / group).mkdir(exist_ok=True)
        (copy / group / f"{path.stem}.yaml").write_text(staged_text(path), encoding="utf-8")
