"""Rewrites a reference in every way that this device has, and runs each without compiling it."""

import warnings

import torch

from harness.engine.graph.patterns import with_options
from harness.engine.graph.rewriting import Choice, families_in, rewrite
from harness.engine.kernels.recorded import Recorded
from harness.engine.tensors import tensors_in
from tests.engine.graph.paged_kernel import KERNEL

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def inputs_from(make, seed):
    torch.manual_seed(seed)
    with DEVICE:
        return tuple(make())


def rewrites(reference, make):
    """Each is checked on other values than it was recorded with, so none can be built into it."""
    with torch.no_grad(), DEVICE, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # flex_attention's, about not being compiled
        recorded = Recorded(reference, lambda: inputs_from(make, 0), DEVICE.type == "cuda")
        assert not recorded.graph.obstacle
        with torch.device("cpu"):
            found = list(_distinct(recorded))
        expected = tensors_in(reference(*inputs_from(make, 1)))
        for each in found:
            call = recorded.called_with_inputs(each.program.function())
            try:
                _require_close(tensors_in(call(*inputs_from(make, 1))), expected)
            except Exception as error:
                error.add_note(each.program.source)
                raise
        with torch.device("cpu"):
            by_library = _by_library(recorded)
        if by_library:
            # A library plans for the lengths and pages that it was shown.
            call = recorded.called_with_inputs(by_library.program.function())
            inputs = [
                new if torch.is_tensor(new) and new.is_floating_point() and new.dim() else old
                for old, new in zip(inputs_from(make, 0), inputs_from(make, 1), strict=True)
            ]
            if list(map(_form, inputs)) != list(map(_form, inputs_from(make, 0))):
                inputs = inputs_from(make, 0)
            _require_close(tensors_in(call(*inputs)), tensors_in(reference(*inputs)))
    return [each.kind for each in with_options(recorded.patterns, DEVICE)], found


def _form(value):
    return getattr(value, "shape", None)


def _by_library(recorded):
    if "attention" not in families_in(recorded.patterns, DEVICE):
        return None
    choice = Choice(kernels={"attention": KERNEL})
    found = rewrite(recorded.graph, recorded.patterns, choice, DEVICE)
    return found if found.by_kernel else None


def _distinct(recorded):
    choices, sources = [Choice()], set()
    for family, options in families_in(recorded.patterns, DEVICE).items():
        choices += [Choice({family: option}) for option in options]
    for choice in choices:
        found = rewrite(recorded.graph, recorded.patterns, choice, DEVICE)
        if found.program.source not in sources:
            sources.add(found.program.source)
            yield found


def _require_close(got, expected):
    assert [(e.shape, e.dtype) for e in got] == [(e.shape, e.dtype) for e in expected]
    for ours, theirs in zip(got, expected, strict=True):
        finite = theirs.isfinite()
        assert torch.equal(ours[~finite], theirs[~finite])
        ours, theirs = ours[finite].double(), theirs[finite].double()
        assert (ours - theirs).norm() <= 0.015 * theirs.norm()


def is_whole(found):
    """Every pattern has a call, and no product runs as it was written."""
    return all(
        not each.unwritten and not any(step.matrix_flops for step in each.program.steps)
        for each in found
    )
