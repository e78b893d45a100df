"""Source for each of torch's attention kernels."""

from dataclasses import dataclass

import torch

from harness.engine.graph.codegen.program import Block
from harness.engine.graph.obstacles import Unserved

_KERNELS = {"cudnn": "CUDNN_ATTENTION", "efficient": "EFFICIENT_ATTENTION"}
# Up to this many queries for each key, the scores are no larger than the keys.
MOST_DECODE_ROWS = 128
_WIDEST_FLASH = 256
_WIDEST_FLEX = 1024  # Triton would take minutes to find that more does not fit

Results = tuple[str, str]  # the variables of the output and, if it was wanted, of the log-sum-exp


@dataclass(frozen=True)
class Operands:
    """Variables with the dimensions batch, heads, positions and width."""

    queries: list[str]  # one for each product that the scores are the sum of
    keys: list[str]
    values: str
    widths: tuple[int, int]  # of all the keys together, and of the values
    dtype: torch.dtype
    scale: float
    wants_lse: bool
    zeroes_hidden: bool = False  # a row with no visible key gives zeros, as in a fused kernel

    def joined(self, block: Block) -> tuple[str, str]:
        if len(self.queries) == 1:
            return self.queries[0], self.keys[0]
        block.is_plain = False
        q, k = (f"torch.cat([{', '.join(each)}], -1)" for each in (self.queries, self.keys))
        return block.let("q", q), block.let("k", k)

    def padded_values(self) -> tuple[str, str]:
        """For a kernel with one width: the values, and the index that undoes their padding."""
        extra = self.widths[0] - self.widths[1]
        if extra <= 0:
            return self.values, ""
        return f"F.pad({self.values}, (0, {extra}))", f"[..., :{self.widths[1]}]"


def folds_groups(backend: str) -> bool:
    """Whether it needs as many key heads as query heads."""
    return backend in ("efficient", "matmul")


def masked(
    block: Block, backend: str, given: Operands, mask: str | None = None, causal: bool = False
) -> Results:
    """`mask` is added to the scores, and has their dtype."""
    out, lse = block.program.name("out"), block.program.name("lse")
    if backend == "cudnn" and given.dtype.itemsize > 2:
        raise Unserved("cuDNN's attention takes only 16-bit inputs")
    if backend == "matmul":
        return _two_products(block, given, mask, out, lse)
    (q, k), v, scale = given.joined(block), given.values, f"scale={given.scale!r}"
    if not given.wants_lse:
        grouped = "" if folds_groups(backend) else ", enable_gqa=True"
        options = f"{mask}, is_causal={causal}, {scale}{grouped}"
        line = f"{out} = F.scaled_dot_product_attention({q}, {k}, {v}, {options})"
        if backend in _KERNELS:
            block.lines += [f"with sdpa_kernel(SDPBackend.{_KERNELS[backend]}):", f"    {line}"]
        else:
            block.lines.append(line)
    elif backend in _KERNELS:
        bias = mask and f"{mask}.expand(*{q}.shape[:3], {k}.shape[2])"
        arguments = f"{q}, {k}, {v}, {bias}, True, 0.0, {causal}, {scale}"
        block.lines += [
            f"{out}, {lse} = aten._scaled_dot_product_{backend}_attention({arguments})[:2]",
            f"{lse} = {lse}.flatten(2)[..., :{q}.shape[2]]",
        ]
    else:
        v, cut = given.padded_values()
        if (extra := given.widths[1] - given.widths[0]) > 0:
            q, k = (f"F.pad({each}, (0, {extra}))" for each in (q, k))
        arguments = f"{q}, {k}, {v}, 0.0, {causal}, attn_mask={mask}, {scale}"
        block.lines.append(
            f"{out}, {lse} = aten._scaled_dot_product_flash_attention_for_cpu({arguments})"
        )
        block.lines += [f"{out} = {out}{cut}"] if cut else []
    return out, lse


def _two_products(block: Block, given: Operands, mask: str | None, out: str, lse: str) -> Results:
    """For decoding. It takes any width, and joins no keys."""
    block.is_plain = False
    terms = [
        f"torch.bmm({q}.flatten(0, 1), {k}.flatten(0, 1).mT, torch.float32)"
        if block.program.device.type == "cuda" and given.dtype.itemsize == 2
        else f"torch.bmm({q}.flatten(0, 1), {k}.flatten(0, 1).mT)"
        for q, k in zip(given.queries, given.keys, strict=True)
    ]
    text = f"({' + '.join(terms)}).unflatten(0, {given.values}.shape[:2]) * {given.scale!r}"
    scores = block.let("scores", f"{text} + {mask}" if mask else text)
    weights = (
        f"aten._safe_softmax({scores}, -1)" if given.zeroes_hidden else f"{scores}.softmax(-1)"
    )
    block.lines.append(f"{out} = {weights}.to({given.dtype}) @ {given.values}")
    block.lines += [f"{lse} = {scores}.logsumexp(-1)"] if given.wants_lse else []
    return out, lse


def flash(
    block: Block,
    given: Operands,
    window: tuple[int | None, int | None],
    lengths: str,
    used: str | None = None,
) -> Results:
    """Its operands have positions before heads. The window's ends count from the last key.

    `lengths` are the starts of the queries and of the keys, and then the most of each.
    """
    if given.dtype.itemsize > 2 or not given.widths[1] <= given.widths[0] <= _WIDEST_FLASH:
        raise Unserved("FlashAttention takes only 16-bit inputs, up to 256 wide")
    if any(each is not None and each < 0 for each in window):
        raise Unserved("FlashAttention does not take this mask")
    out, lse = block.program.name("out"), block.program.name("lse")
    (q, k), (v, cut), causal = given.joined(block), given.padded_values(), window == (None, 0)
    arguments = f"{q}, {k}, {v}, {lengths}, 0.0, {causal}, False, scale={given.scale!r}"
    if not causal and window != (None, None):
        left, right = (-1 if each is None else each for each in window)
        arguments += f", window_size_left={left}, window_size_right={right}"
    arguments += f", seqused_k={used}" if used else ""
    block.lines.append(f"{out}, {lse} = aten._flash_attention_forward({arguments})[:2]")
    block.lines += [f"{out} = {out}{cut}"] if cut else []
    return out, lse


def flex(
    block: Block,
    given: Operands,
    score_mod: str | None,
    block_mask: str | None,
    avoids_decoding: bool = False,
) -> Results:
    if max(given.widths) > _WIDEST_FLEX:
        raise Unserved(f"flex_attention takes heads up to {_WIDEST_FLEX} wide")
    block.is_plain = False
    out, lse = block.program.name("out"), block.program.name("lse")
    arguments = f"{', '.join(given.joined(block))}, {given.values}, {score_mod}, {block_mask}"
    call = f"flex.flex_attention({arguments}, scale={given.scale!r}, enable_gqa=True"
    call += ', kernel_options={"FORCE_USE_FLEX_ATTENTION": True}' if avoids_decoding else ""
    if given.wants_lse:
        block.lines.append(f"{out}, {lse} = {call}, return_aux=flex.AuxRequest(lse=True))")
        block.lines.append(f"{lse} = {lse}.lse")
    else:
        block.lines.append(f"{out} = {call})")
    return out, lse
