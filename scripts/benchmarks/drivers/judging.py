"""Judges each KernelBench problem's own reference, and zeros, at a reduced size.

python scripts/benchmarks judging FOLDER [OVERRIDE ...]
"""

import json
import tempfile
from collections import Counter
from pathlib import Path

import torch

from benchmarks.launching import harness
from benchmarks.printing import table
from harness.config.points import points_of
from harness.engine.tasks.describing import describe_task
from harness.engine.tasks.loading import sources_of
from harness.engine.tasks.shrinking import reduced_shape
from harness.engine.tasks.sizing import Rules

KERNELS = {
    "reference": "ModelNew = Model\n",
    "zeros": "class ModelNew(Model):\n    forward = lambda *given: 0 * Model.forward(*given)\n",
}


@torch.no_grad()
def reduced(words: list[str], cache: Path) -> list[str]:
    request = points_of(words)[0].request
    spec, task = describe_task(request, sources_of(request.task), cache, Rules())
    shape = reduced_shape(task, spec)[0]
    return [f"task.shape.{dim}={json.dumps(size)}" for dim, size in shape.items()]


def main(folder: str, *overrides: str) -> None:
    counts = Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as scratch:
        for path in sorted(Path(folder).glob("*.py")):
            words = ["task=file", f"task.path={path}", "incumbent=none", "timer.max_s=0.05"]
            words += [*reduced(words, Path(scratch)), *overrides]
            for name, text in KERNELS.items():
                Path(scratch, "kernel.py").write_text(text)
                [run] = harness(*words, f"candidate.path={scratch}/kernel.py", may_fail=True)
                tags = run["tags"]
                status = tags.get("candidate.status", "failed")
                counts[name, status] += 1
                if (status == "ok") != (name == "reference"):
                    print(path.stem, name, status, tags.get("candidate.reason"), flush=True)
    table("candidate|status|problems", [[*key, str(n)] for key, n in sorted(counts.items())])
