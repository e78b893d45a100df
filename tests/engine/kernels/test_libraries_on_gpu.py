"""Each kernel of each library that is installed gives the answer of a task that is not built in."""

import pytest

from harness.engine.kernels.libraries import library_named, library_names
from tests.engine.kernels.library_cases import CASES, task_text

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

KERNELS = [
    (name, case, is_gradient)
    for name in library_names()
    for case, (_, _, operation) in CASES.items()
    if (kernel := library_named(name).kernels.get(operation.partition("(")[0]))
    for is_gradient in (False, True)[: 1 + kernel.has_gradient]
]
ATTEND = """
def attend(q, k, v, window=10**6, cap=0):
    k, v = (each.float().repeat_interleave(q.shape[-2] // k.shape[-2], -2) for each in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.float(), k) / 9
    scores = cap * torch.tanh(scores / cap) if cap else scores
    i, j = (torch.arange(each.shape[-3], device=q.device) for each in (q, k))
    behind = (i + len(j) - len(i))[:, None] - j
    scores = scores.masked_fill((behind < 0) | (behind > window), -torch.inf)
    out = torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1), v)
    return out.bfloat16(), scores.logsumexp(-1).mT
def paged(q, cache, table, q_starts, lengths):
    out = torch.zeros_like(q)
    for b, length in enumerate(lengths.tolist()):
        rows = slice(*q_starts[b : b + 2].tolist())
        k, v = (cache[table[b], part].flatten(0, 1)[:length] for part in (0, 1))
        out[rows] = attend(q[rows], k, v)[0]
    return out
"""
DENSE = "r(2, {}, 8, 128), r(2, 512, 2, 128), r(2, 512, 2, 128)"
ATTENTIONS = {
    "prefill with its log-sum-exp": (DENSE.format(256), "attend"),
    "capped decoding in a window": (DENSE.format(1), "lambda *given: attend(*given, 99, 2.0)[0]"),
    "paged prefill": (
        "r(70, 8, 128), r(24, 2, 16, 2, 128), torch.randperm(24).view(3, 8), "
        "torch.tensor([0, 10, 50, 70]), torch.tensor([100, 77, 128])",
        "paged",
    ),
}


@pytest.fixture
def tags_of(cli, task_file):
    def run(name, text, *words):
        if not library_named(name).is_installed:
            pytest.skip(f"needs {name}")
        brief = "timer.max_s=0.02", "timeout_s=900"
        return cli(*task_file(text), f"incumbent={name}", *brief, *words, "--json").run["tags"]

    return run


@pytest.mark.parametrize(("name", "case", "is_gradient"), KERNELS)
def test_a_library_serves_an_operation(tags_of, name, case, is_gradient):
    tags = tags_of(name, task_text(*CASES[case]), f"task.backward={is_gradient}")
    if "Please upgrade Triton" in tags.get(f"{name}.reason", ""):
        pytest.skip("the library refuses this Triton on this card")
    assert tags[f"{name}.status"] == "ok", tags.get(f"{name}.reason")
    assert (tags[f"{name}.call"], tags["best"]) == (CASES[case][2], name)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *(("flashinfer", case) for case in ATTENTIONS),
        *(("flash_attn", e) for e in [*ATTENTIONS][:2]),
    ],
)
def test_a_library_serves_attention(tags_of, name, case):
    inputs, reference = ATTENTIONS[case]
    tags = tags_of(name, ATTEND + task_text(inputs, reference))
    assert tags[f"{name}.status"] == "ok", tags.get(f"{name}.reason")
    assert f"{name}.untimed" in tags


def test_flash_attention_serves_the_gradient(tags_of):
    text = ATTEND + task_text(DENSE.format(512), "lambda *given: attend(*given)[0]")
    tags = tags_of("flash_attn", text, "task.backward=true")
    assert tags["flash_attn.status"] == "ok", tags.get("flash_attn.reason")
