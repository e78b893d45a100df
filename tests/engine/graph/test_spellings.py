"""Seeded random spellings. `rewrites` checks every rewrite against its reference."""

import random

import pytest

from tests.engine.graph import spellings
from tests.engine.graph.rewriting import is_whole, rewrites

SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 80))]


@pytest.mark.parametrize("seed", SEEDS)
def test_attention_in_any_spelling_becomes_one_call(seed):
    kinds, found = rewrites(*spellings.attention(random.Random(seed)))
    assert kinds == ["attention"]
    assert is_whole(found)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("near_miss", spellings.NEAR_MISSES)
def test_a_near_miss_is_rewritten_correctly_or_left_alone(near_miss, seed):
    _, found = rewrites(*spellings.attention(random.Random(seed), near_miss))
    assert not any("attention(" in each.program.source for each in found)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_product_in_any_spelling_runs_in_its_inputs_precision(seed):
    [kind], found = rewrites(*spellings.product(random.Random(seed)))
    call = {"fp8 product": "_scaled_mm(", "int8 product": "_int_mm("}.get(kind, "mm")
    assert all(call in each.program.source for each in found)
