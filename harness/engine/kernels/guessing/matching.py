"""Tries guesses on a task's inputs, until one gives its answer."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.engine.graph.patterns.attention.one_call import sdpa_name
from harness.engine.graph.steps import Graph
from harness.engine.internals import tree_leaves
from harness.engine.kernels.guessing.guesses import Clues, Guess
from harness.engine.tensors import Inputs, OutputForm, tensors_in


@dataclass(frozen=True)
class Match:
    guess: Guess
    picks: tuple[int, ...]  # which of its results each output is
    forms: list[OutputForm]

    def calling(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        """Turns a function of the guess's operands into one of the reference's form."""

        def call(*inputs: Any) -> Any:
            results = tensors_in(kernel(*self.guess.operands(tensors_in(inputs))))
            if self.guess.heads_first:
                results[0] = results[0].transpose(1, 2)
            outputs = tuple(
                results[pick].reshape(shape).to(dtype)
                for pick, (shape, dtype, _) in zip(self.picks, self.forms, strict=True)
            )
            return outputs[0] if len(outputs) == 1 else outputs

        return call


def clues_of(graph: Graph, inputs: Inputs, forms: list[OutputForm]) -> Clues:
    leaves = tree_leaves([inputs, [(step.args, step.kwargs) for step in graph.steps]])
    return Clues(
        tensors_in(inputs),
        list(dict.fromkeys(each for each in leaves if type(each) is float)),
        {step.name for step in graph.steps},
        any(step.matrix_flops for step in graph.steps),
        [shape for shape, _, _ in forms],
    )


def first_match(
    tried: Iterable[Guess], inputs: Inputs, forms: list[OutputForm], accepts: Callable[[Any], bool]
) -> Match | None:
    on_meta = [torch.empty_like(each, device="meta") for each in tensors_in(inputs)]
    wanted = [(torch.Size(shape).numel(), dtype.is_floating_point) for shape, dtype, _ in forms]
    for guess in tried:
        try:
            # On meta tensors first: a result of the wrong shape can be enormous.
            results = tensors_in(guess.plain(*guess.operands(on_meta)))
            offered = [(each.numel(), each.is_floating_point()) for each in results]
            for picks in itertools.permutations(range(len(results)), len(forms)):
                if [offered[pick] for pick in picks] != wanted:
                    continue
                match = Match(guess, picks, forms)
                if guess.is_random or accepts(match.calling(guess.plain)(*inputs)):
                    return match
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            continue
    return None


def possible_attentions(inputs: Inputs) -> Iterator[Guess]:
    tensors = tensors_in(inputs)
    if len(tensors) not in (3, 4) or any(each.dim() not in (3, 4) for each in tensors[:3]):
        return
    numbers = [each for each in tree_leaves(inputs) if type(each) is float]
    masks = ["mask", "inverted mask"] if len(tensors) == 4 else ["no mask", "causal"]
    for heads_first, mask, scale in itertools.product((True, False), masks, (None, *numbers, 1.0)):
        plain = functools.partial(_attention, heads_first, mask, scale)
        yield Guess("attention", sdpa_name(heads_first, mask, scale), plain, tuple)


def _attention(heads_first: bool, mask: str, scale: float | None, *tensors: Tensor) -> Tensor:
    def arranged(x: Tensor) -> Tensor:
        return x if heads_first else x.transpose(-3, -2)

    # The fast backends take only four dimensions.
    q, k, v = (arranged(each if each.dim() == 4 else each[None]) for each in tensors[:3])
    given = None if len(tensors) == 3 else ~tensors[3] if mask == "inverted mask" else tensors[3]
    options = {"is_causal": mask == "causal", "enable_gqa": q.shape[1] != k.shape[1]}
    result = arranged(F.scaled_dot_product_attention(q, k, v, given, scale=scale, **options))
    return result if tensors[0].dim() == 4 else result[0]
