"""Every plan agrees with its reference in fp64, and none raises the floor."""

import pytest
import torch

from harness.core.ceilings import from_datasheet
from harness.core.datasheets import datasheets
from harness.core.roofline import floor_of
from harness.engine.graph import plans
from harness.engine.graph.counting import count_version, version_of
from harness.engine.graph.planning import plans_of
from harness.engine.graph.plans.rearranging import laid_out, merged, without_updates
from harness.engine.graph.plans.rolling import rolled
from harness.engine.graph.plans.search import Effort, Search
from tests.engine.graph.networks import SIZES, WITH_ONES, network

CARDS = [from_datasheet(datasheets()[name]) for name in ("h100_sxm", "b200", "a100_sxm_80gb")]
BATCH = 20


def every_order(version):
    """The least and the most lifting of each tensor, whether or not that gains."""
    times = plans._times(version, plans.model.BY_TIME)
    search = Search(version.graph, plans.model.BY_TIME, times, Effort(10**6))
    for root, is_whole in search._roots():
        tried = list(search._search(root, is_whole))
        for each in [*tried[:1], *tried[1:][-1:]]:
            if search._reads_in_time(each, search._shares(each, set(), set())):
                yield plans._reordered(version, (each,), in_fp32=False)


def require_same(version, source, reference, inputs):
    run = version.called_with_inputs(version.program.function())
    expected = reference(*inputs)
    error = (run(*inputs) - expected).norm()
    # A square that is multiplied out, and then its root, has half the digits.
    bound = 1e-6 if version.cancelling else 1e-11
    assert error <= bound * (expected.norm() + 1), f"{source}\n{version.program.source}"


def check(seed, sizes=SIZES):
    """Returns whether it has a plan."""
    torch.manual_seed(seed)
    source, reference, make = network(seed, sizes)
    written = version_of(reference, make(), has_tf32=False)
    count = count_version(written)
    found = plans_of(written, count)
    others = [rearrange(written) for rearrange in (merged, laid_out, without_updates, rolled)]
    for version in filter(None, [found.fastest, found.least, *others, *every_order(written)]):
        require_same(version, source, reference, make())
        [old], [new] = written.graph.outputs, version.graph.outputs
        assert old.buffer.is_input or (not new.buffer.is_input and new.bytes >= old.bytes), source
    for card in CARDS if found.count else ():
        assert floor_of(found.count.work, card).us <= floor_of(count.work, card).us, source
    return bool(found.fastest or found.least)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(BATCH * at, marks=pytest.mark.slow) for at in range(1, 4))]
)
@torch.no_grad()
def test_each_plan_of_a_random_network_is_right(first):
    planned = [check(seed) for seed in range(first, first + BATCH)]
    assert 0 < sum(planned) < BATCH


@torch.no_grad()
def test_each_plan_is_right_where_sizes_are_one():
    planned = [check(seed, WITH_ONES) for seed in range(800, 800 + BATCH)]
    assert 0 < sum(planned) < BATCH
