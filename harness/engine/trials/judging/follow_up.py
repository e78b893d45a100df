"""Calls a wrong candidate again on the same values, to learn more than one answer shows."""

import functools
import math

from harness.engine.checking.diagnosis import Diagnosis, diagnosis_of, with_remark
from harness.engine.trials.judging import Broken, Wrong
from harness.engine.trials.judging.calls import Calls


def full_diagnosis(calls: Calls) -> Diagnosis | None:
    """Says what was wrong with the last answer, if its values were at fault."""
    if not calls.failure:
        return None
    seeded, found = calls.failure
    oracle, remarks = calls.oracle(seeded), []
    try:
        again = diagnosis_of(oracle, calls.answer_to(seeded))
        if not again or not math.isclose(again.wrong, found.wrong, rel_tol=0.01):
            remarks.append("It differs from call to call, as a race or a stale read does.")
        guarded = diagnosis_of(oracle, calls.answer_to(seeded, is_guarded=True))
        if guarded and guarded.has_unwritten:
            return guarded
    except Wrong as error:
        remarks.append(f"Also, {error}.")
    except Broken:
        pass  # the first answer's diagnosis stands
    return functools.reduce(with_remark, remarks, found)
