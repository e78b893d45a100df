import stat
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from harness.core.datasheets import datasheets, describes
from harness.engine.tasks.catalogue import gemm
from harness.engine.tasks.loaders._safetensors import read_tensor
from harness.engine.tensors import torch_dtype
from harness.runner.pools import visible_gpus
from harness.system.errors import BadInput
from harness.system.locks import file_lock


@pytest.mark.parametrize(
    ("reported", "cards"),
    [
        ("AMD Instinct MI300X VF", ["mi300x"]),
        ("NVIDIA GH200 120GB", ["gh200_96gb"]),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", ["rtx_pro_6000_server"]),
        ("NVIDIA H200", ["h200"]),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", []),
    ],
)
def test_a_drivers_name_finds_its_own_card_alone(reported, cards):
    assert [name for name, card in datasheets().items() if describes(card, reported)] == cards


def test_an_unknown_peak_is_an_error_only_for_work_that_needs_it(quick):
    assert quick("task=gemm", "hardware=a30").run["metrics"]["floor_us"] == pytest.approx(
        2 * 8192**3 / 165e6
    )
    assert quick("task=softmax", "hardware=a30").refused("fp32 peak of a30 is not known")
    assert quick("task=softmax", "hardware=a30", "hardware.tflops.fp32=10").status == 0
    tf32 = "task=gemm", "task.dtype=fp32", "task.allow_tf32=true", "hardware=rtx_pro_6000_server"
    assert quick(*tf32).refused("tf32 peak")


def test_rocm_counts_its_gpus_by_its_own_variable(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,5")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert visible_gpus(2) == ["2", "5"]


def test_fp8_on_an_mi300_is_its_own_kind(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "hip", "7.0")
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(
            torch.cuda,
            "get_device_properties",
            lambda: SimpleNamespace(gcnArchName="gfx942:xnack-"),
        )
        dtype = torch_dtype("fp8")
    assert dtype == torch.float8_e4m3fnuz
    assert (
        gemm.reference(*gemm.make_inputs(2, 2, 2, dtype=dtype, device="cpu")).dtype
        == torch.bfloat16
    )


def test_safetensors_are_read_in_their_own_dtype_and_may_be_empty():
    header = b'{"x": {"dtype": "F16", "shape": [0], "data_offsets": [0, 0]}}'
    Path("x").write_bytes(len(header).to_bytes(8, "little") + header)
    assert read_tensor(Path("x"), "x", [0], torch.float16).shape == (0,)
    with pytest.raises(BadInput, match=r"holds torch\.float16"):
        read_tensor(Path("x"), "x", [0], torch.bfloat16)


def test_a_lock_is_open_for_writing_as_nfs_needs():
    with file_lock(Path("lock").absolute()):
        links = Path("/proc/self/fd").iterdir()
        [own] = [each for each in links if each.resolve() == Path("lock").resolve()]
        assert own.lstat().st_mode & stat.S_IWUSR
