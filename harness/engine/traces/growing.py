"""Finds calls that differ only in a length which rises by one, as the steps of decoding do."""

import itertools
import operator
import re
from collections import defaultdict

_INTEGER = re.compile(r"(?<![\w.])\d+(?![\w.])")
_LEAST_STEPS = 4  # fewer forms in a row may be a coincidence
_MOST_TRIED = 32  # forms that are tried as the one after a first

Numbers = tuple[int, ...]


def growing(forms: list[str]) -> list[list[int]]:
    """Returns the forms' positions in groups. A group is one form, or a series.

    The forms of a series are the same text but for integers, of which each rises evenly and one
    by one. Forms that are equal differ in what they do not show, and are in different groups.
    """
    alike: dict[str, dict[Numbers, list[int]]] = defaultdict(lambda: defaultdict(list))
    for at, form in enumerate(forms):
        alike[_INTEGER.sub("0", form)][_numbers_in(form)].append(at)
    groups = []
    for left in alike.values():
        while left:
            series = _longest_series(left)
            series = series if len(series) >= _LEAST_STEPS else series[:1]
            groups.append([left[each].pop(0) for each in series])
            for each in series:
                if not left[each]:
                    del left[each]
    return groups


def lengths_of(series: list[str]) -> str:
    """Returns the lengths of a series' forms in words."""
    pairs = zip(_numbers_in(series[0]), _numbers_in(series[-1]), strict=True)
    first, last = max(pair for pair in pairs if pair[1] - pair[0] == len(series) - 1)
    return f"lengths {first:,} to {last:,}"


def _numbers_in(form: str) -> Numbers:
    return tuple(map(int, _INTEGER.findall(form)))


def _longest_series(left: dict[Numbers, list[int]]) -> list[Numbers]:
    """Returns the longest series that starts at the form which came first."""
    first, *others = itertools.islice(left, _MOST_TRIED)
    longest = [first]
    for second in others:
        rise, series = tuple(map(operator.sub, second, first)), [first]
        if min(rise) < 0 or 1 not in rise:
            continue
        while (following := tuple(map(operator.add, series[-1], rise))) in left:
            series.append(following)
        longest = max(longest, series, key=len)
    return longest
