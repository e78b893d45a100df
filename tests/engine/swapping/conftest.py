import contextlib

import pytest
import torch

from harness.engine import internals


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    # A compile that fails would otherwise run the plain model, and give the right outputs.
    with internals.raising_compile_errors(), pytest.MonkeyPatch.context() as patch:
        serving = internals.serving_a_model
        patch.setattr(internals, "serving_a_model", lambda: _strictly(serving()))
        yield


def _strictly(serving):
    stack = contextlib.ExitStack()
    stack.enter_context(serving)
    stack.enter_context(internals.raising_compile_errors())
    return stack


@pytest.fixture
def _without_inductor(monkeypatch):
    """Traces forward and backward as Inductor does, and runs the result with torch's operators."""
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(internals, "inductor", lambda module, inputs, _: aot_eager(module, inputs))
