"""What someone else's run would execute if it were replayed."""

from harness.core.spec import Spec
from harness.engine.tasks.catalogue import builtin_sources, catalogue_names
from harness.system.errors import BadInput


class Untrusted(BadInput):
    def __init__(self, run_id: str, shown: dict[str, str]) -> None:
        super().__init__(
            f"run {run_id} was not made here, and a replay would run what is shown above with "
            "your rights. Read it, then add --trust."
        )
        self.shown = shown


def require_harmless(run_id: str, spec: Spec) -> None:
    env, sources, name = spec.request.env, spec.sources, spec.request.task.name
    settings = {
        "task.library": spec.request.task.library,
        "task.args": ", ".join(spec.request.task.args),
        "env.python": env.python,
        "env.packages": " ".join(env.packages),
        "env.index_url": env.index_url,
        **{f"env.vars.{key}": repr(text) for key, text in env.vars.items()},
        # Some of these name a compiler to start.
        **{f"env.inductor.{key}": repr(value) for key, value in env.inductor.items()},
    }
    shown = {key: text for key, text in settings.items() if text}
    if name not in catalogue_names() or sources != builtin_sources(name):
        shown |= {f"source {file}": text for file, text in sources.texts.items()}
    if candidate := spec.candidate:
        shown |= {f"candidate {file}": text for file, text in candidate.texts.items()}
        if candidate.binary is not None:
            shown[f"candidate {candidate.entry}"] = "a compiled library, which cannot be shown"
    elif path := spec.request.candidate.path:
        shown["candidate.path"] = path
    if shown:
        raise Untrusted(run_id, shown)
