"""A module that TVM has exported. It needs TVM's runtime, but not its compiler."""

import base64
from pathlib import Path
from typing import Any

from harness.core.spec import Sources
from harness.engine.kernels.candidates._tvm import import_tvm
from harness.system.errors import BadInput
from harness.system.files import replacing

SUFFIXES = (".so",)


def gather(path: Path) -> Sources:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from error
    return Sources(path.name, {}, str(path.parent), base64.b64encode(data).decode())


def load(sources: Sources, name: str | None, cache: Path, given: dict[str, Any]) -> Any:
    path = cache / "sources" / f"{sources.sha256[:32]}.so"
    with replacing(path) as draft:
        draft.write_bytes(base64.b64decode(sources.binary or ""))
    module = import_tvm().runtime.load_module(str(path))
    return module[name or "main"]
