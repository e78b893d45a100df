"""Tries a candidate that is right on the task's own values on harder ones."""

import contextlib
import functools
import math
from dataclasses import dataclass

import torch

from harness.engine.checking.reference import outputs_in
from harness.engine.checking.spoiling import has_nan
from harness.engine.trials.judging import Broken, Wrong
from harness.engine.trials.judging.calls import Calls
from harness.engine.trials.judging.hardships import (
    Hardship,
    hardships_for,
    initial_of,
    nudge,
    train_weights,
    weights_of,
)
from harness.engine.trials.judging.process import CandidateProcess
from harness.engine.trials.log import TrialLog
from harness.system.errors import explain

_TRAINED = Hardship("weights that are not their initial ones and zeros", lambda _: None)
# An error may be this many times what one rounding of the inputs would cause.
_OVER_SENSITIVITY = 4


@dataclass(frozen=True)
class Fragility:
    findings: tuple[str, ...] = ()  # a sentence for each kind of value that it fails on
    skips_weights: bool = False


def fragility_of(calls: Calls, process: CandidateProcess, log: TrialLog, seed: int) -> Fragility:
    """Returns what it fails on. Nothing can follow, since the weights are changed for good."""
    if calls.is_random:
        return Fragility()
    findings: dict[Hardship, str] = {}

    def attempt(hardship: Hardship) -> None:
        try:
            calls.let_go()
            log.step("running the reference on hard inputs")
            complaint = _complaint_on(hardship, calls, seed)
        except (Wrong, Broken) as error:
            findings[hardship] = str(error)
            raise
        if complaint:
            findings[hardship] = complaint

    try:
        with contextlib.suppress(Wrong, Broken):  # its process may be of no further use
            calls.let_go()
            log.step("making hard inputs")
            for hardship in list(hardships_for(calls.values.for_seed(seed).fresh())):
                attempt(hardship)
            models = calls.values.models
            if kinds := set(filter(None, map(initial_of, weights_of(models)))):
                train_weights(models, kinds)
                process.ask("train_weights", kinds)
                attempt(_TRAINED)
    except RuntimeError as error:  # out of memory, or the reference has faulted the device
        log.warn(f"Not all hard inputs were tried: {explain(error, 200)}")
    said = (f"With {hardship.name}, {why}." for hardship, why in findings.items())
    return Fragility(tuple(said), _TRAINED in findings)


def _complaint_on(hardship: Hardship, calls: Calls, seed: int) -> str | None:
    """Returns how the candidate fails on such values, if the reference is accurate on them."""
    seeded = calls.values.for_seed(seed, hardship.change)
    try:
        oracle = calls.oracle(seeded)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the reference refuses them
        torch.ones((), device=seeded.device).item()  # raises if that has faulted the device
        return None
    if oracle.forms != calls.all_forms or not oracle.is_accurate:
        return None
    finding = oracle.check(answer := calls.answer_to(seeded))
    if not (finding.complaint and finding.is_sure):
        return None
    if any(map(has_nan, outputs_in(answer))):
        return finding.complaint
    rounded = functools.partial(nudge, is_tf32=calls.is_tf32)
    moved = calls.oracle(calls.values.for_seed(seed, hardship.change, rounded)).answer()
    allowed = oracle.check(calls.nested(moved))
    is_within = (finding.error or math.inf) <= _OVER_SENSITIVITY * (allowed.error or math.inf)
    return None if allowed.complaint and is_within else finding.complaint
