"""Memory that the judge and a candidate both map."""

import os

import torch

from harness.engine.trials.judging.shared_memory import cpu_block, opened


def test_a_block_is_shared_under_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    ours = cpu_block(4096)
    theirs = opened(ours.handle, torch.device("cpu"))
    ours.memory[:3] = b"abc"
    assert theirs.address != ours.address
    assert theirs.storage(0, 3).tolist() == list(b"abc")
