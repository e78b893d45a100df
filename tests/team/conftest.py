from pathlib import Path

import pytest

# A point waits while the file `hold-N` exists, and fails while `break-N` does.
STEERED = """
def make_inputs(n, *, dtype, device):
    if device.type != "meta":
        with open("seen", "a") as file:
            print(n, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), file=file)
        while os.path.exists(f"hold-{n}"):
            time.sleep(0.02)
        assert not os.path.exists(f"break-{n}")
    return (torch.randn(n, dtype=dtype, device=device),)
"""


@pytest.fixture
def steered(task_file):
    return task_file(STEERED)


@pytest.fixture
def seen():
    """For each point that has begun: its n, its worker's id, and the GPUs that it could see."""
    return lambda: (
        [line.split() for line in Path("seen").read_text().splitlines()]
        if Path("seen").exists()
        else []
    )
