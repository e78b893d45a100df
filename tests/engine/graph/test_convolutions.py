"""A convolution whose windows do not overlap is also written as a product."""

import pytest
import torch
import torch.nn.functional as F

from tests.engine.graph.rewriting import rewrites

PATCHES = {
    "an embedding": (
        lambda x, w, b: F.conv2d(x, w, b, 4).flatten(2).mT + 1,
        (2, 3, 16, 12),
        (8, 3, 4, 4),
    ),
    "a remainder": (lambda x, w, b: F.conv2d(x, w, None, [4]), (2, 3, 15, 18), (8, 3, 4, 4)),
    "gaps": (lambda x, w, b: F.conv2d(x, w, b, (3, 5)).relu_(), (2, 3, 15, 18), (8, 3, 2, 4)),
    "no batch": (lambda x, w, b: F.conv1d(x, w, b, 5), (3, 20), (8, 3, 5)),
    "widened tubes": (
        lambda x, w, b: F.conv3d(x.float(), w.float(), b.float(), (1, 4, 4)).bfloat16(),
        (2, 3, 2, 8, 8),
        (8, 3, 1, 4, 4),
    ),
}
NEAR_MISSES = {
    "overlapping": (lambda x, w, b: F.conv2d(x, w, b, (4, 3)), (2, 3, 16, 16), (8, 3, 4, 4)),
    "padded": (lambda x, w, b: F.conv2d(x, w, b, 4, (0, 1)), (2, 3, 16, 16), (8, 3, 4, 4)),
    "dilated": (lambda x, w, b: F.conv2d(x, w, b, 4, 0, 2), (2, 3, 16, 16), (8, 3, 4, 4)),
    "grouped": (lambda x, w, b: F.conv2d(x, w, b, 4, groups=2), (2, 6, 16, 16), (8, 3, 4, 4)),
    "transposed": (lambda x, w, b: F.conv_transpose2d(x, w, b, 4), (2, 8, 4, 4), (8, 8, 4, 4)),
}


@pytest.mark.parametrize("case", [*PATCHES, *NEAR_MISSES])
def test_only_separate_patches_become_a_product(case):
    reference, *shapes = (PATCHES | NEAR_MISSES)[case]
    _, found = rewrites(reference, lambda: [torch.randn(e).bfloat16() for e in (*shapes, (8,))])
    as_products = [each for each in found if "aten.convolution" not in each.program.source]
    assert [each.options for each in as_products] == [{"patches"}] * (case in PATCHES)
