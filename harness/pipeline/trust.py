"""What someone else's run would execute if it were replayed."""

import dataclasses

from harness.core.logged import as_text
from harness.core.settings import changed_in, meaning_of
from harness.core.spec import Sources, Spec
from harness.engine.tasks.catalogue import builtin_sources, catalogue_names
from harness.system.errors import BadInput

# The hashes of built-in tasks as earlier releases had them.
_RELEASED = {"gemm": "d5dea4b7a7b7caddcc26d3f36db0be710efa45b382cb51f6b5aba7ab29962027"}


class Untrusted(BadInput):
    def __init__(self, run_id: str, shown: dict[str, str]) -> None:
        super().__init__(
            f"run {run_id} was not made here, and a replay would run what is shown above with "
            "your rights. Read it, then add --trust."
        )
        self.shown = shown


def require_harmless(run_id: str, spec: Spec) -> None:
    sources, name = spec.sources, spec.request.task.name
    changed = changed_in(spec.request)
    shown = {key: as_text(value) for key, value in changed.items() if not meaning_of(key).harmless}
    if not _is_built_in(name, sources):
        shown |= {f"source {file}": text for file, text in sources.texts.items()}
    kernels = {f"incumbent {name}": each for name, each in spec.extra.items()}
    if spec.candidate:
        kernels["candidate"] = spec.candidate
    for owner, kernel in kernels.items():
        shown |= {f"{owner} {file}": text for file, text in kernel.texts.items()}
        if kernel.binary is not None:
            shown[f"{owner} {kernel.entry}"] = "a compiled library, which cannot be shown"
    if shown:
        raise Untrusted(run_id, shown)


def _is_built_in(name: str, sources: Sources) -> bool:
    if name not in catalogue_names():
        return False
    own = builtin_sources(name)
    is_released = sources.sha256 == _RELEASED.get(name)
    return sources == (dataclasses.replace(own, texts=sources.texts) if is_released else own)
