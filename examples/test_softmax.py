"""A kernel library's own test. Run it with `pytest examples/test_softmax.py`.

On a GPU, add `gate={"headroom": 1.5}` and larger shapes to hold the kernel to its speed too.
"""

from pathlib import Path

import harness

KERNEL = Path(__file__).parent / "kernels/softmax.py"


def test_softmax_is_right_at_odd_sizes_and_on_hard_inputs():
    shapes = [{"rows": 1, "cols": 7}, {"rows": 3, "cols": 1025}]
    harness.gate(task="softmax", candidate=KERNEL, shapes=shapes, check={"hard": True})
