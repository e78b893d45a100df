"""Expands a command line into the points that it asks for."""

import itertools
import math
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.config.composing import Composer, open_composer, request_of
from harness.config.folders import BUILT_IN, choices_in
from harness.config.overrides import Choices, Setting, extra_names, settings_of
from harness.config.schema import GROUPS
from harness.core.codec import encode
from harness.core.point import Point
from harness.core.request import Request
from harness.core.settings import meaning_of
from harness.system.errors import BadInput
from harness.system.limits import MOST_POINTS, require_few_points
from harness.system.secrets import without_secret_value, without_secrets


def points_of(
    arguments: Sequence[str], multirun: bool = False, config_dir: Path | None = None
) -> list[Point]:
    """Returns the points that the arguments ask for. Raises BadInput if no point is usable."""
    with open_composer(config_dir) as composer:
        combinations = combinations_of(composer.choices, arguments, multirun)
        every = (each for typed in combinations for each in _with_named_sweep(composer, typed))
        settings = list(itertools.islice(every, MOST_POINTS + 1))
        require_few_points(len(settings))
        points = [_point(composer, each) for each in settings]
    if not any(point.request for point in points):
        raise BadInput(points[0].refusal)
    return points


def overridden(
    request: Request, arguments: Sequence[str], config_dir: Path | None = None
) -> tuple[Request, set[str]]:
    """Returns a stored request with only the typed keys changed, and those keys."""
    if not arguments:
        return request, set()
    with open_composer(config_dir) as composer:
        choices = composer.choices | {"incumbent.extra": list(request.incumbent.extra)}
        [settings] = combinations_of(choices, arguments, multirun=False)
        keys = {setting.key for setting in settings}
        fixed = {key for key in keys if meaning_of(key).fixed_in_replay} | keys & {"task", "sweep"}
        if fixed:
            raise BadInput(f"a replay keeps its {min(fixed)}. To change that, start a new run.")
        composed = composer.compose(settings)
    config = encode(request)
    composed["incumbent"]["extra"] = request.incumbent.extra | composed["incumbent"]["extra"]
    named = {"candidate.name"} if "candidate.path" in keys else set()
    for key in sorted(keys | named, key=lambda key: key not in GROUPS):
        _copy_key(key.replace("incumbent.names", "incumbent").split("."), composed, config)
    return request_of(config), keys


def _copy_key(path: list[str], source: dict[str, object], target: dict[str, object]) -> None:
    name, value = path[0], source[path[0]]
    stored = target.get(name)
    if not (isinstance(value, dict) and isinstance(stored, dict)) or (
        name in GROUPS and not path[1:]
    ):
        target[name] = value
    elif path[1:]:
        _copy_key(path[1:], value, stored)
    else:
        stored |= value


def combinations_of(
    choices: Choices, arguments: Sequence[str], multirun: bool
) -> list[tuple[Setting, ...]]:
    extra = [*choices.get("incumbent.extra", []), *extra_names(arguments)]
    choices = choices | {"incumbent.extra": extra}
    axes: dict[str, list[Setting]] = {}
    for index, argument in enumerate(arguments):
        settings = settings_of(argument, choices, multirun)
        key = settings[0].key
        # The last value of a key wins, except that dicts merge.
        axis = f"{key} {index}" if settings[0].value.startswith("{") else key
        axes.pop(axis, None)
        axes[axis] = settings
    require_few_points(math.prod(map(len, axes.values())))
    return list(itertools.product(*axes.values()))


def _with_named_sweep(
    composer: Composer, typed: tuple[Setting, ...]
) -> Iterator[tuple[Setting, ...]]:
    """Yields the typed settings on top of each point of `sweep=`.

    A typed task picks its own points.
    """
    by_key = {setting.key: setting for setting in typed}
    sweep, task = by_key.get("sweep"), by_key.get("task")
    if sweep is None or not sweep.overrides:
        yield typed
        return
    lines = composer.compose([sweep])["sweep"]["points"]
    rest = tuple(setting for setting in typed if setting is not sweep)
    # A pattern in a built-in sweep means the built-in choices.
    built_in = choices_in(BUILT_IN)
    choices = built_in if sweep.value in built_in["sweep"] else composer.choices
    has_points = False
    for line in lines:
        try:
            combinations = combinations_of(choices, shlex.split(line), multirun=True)
        except ValueError as error:
            raise BadInput(f"sweep={sweep.value}, point {line!r}: {error}") from error
        for own in combinations:
            if task is None or all(each == task for each in own if each.key == "task"):
                has_points = True
                # Hydra refuses a group that is chosen twice.
                kept = (each for each in own if each.key not in set(GROUPS) & set(by_key))
                yield (Setting("sweep", sweep.value, ()), *kept, *rest)
    if not has_points:
        wanted = f"point with task={task.value}" if task else "points"
        raise BadInput(f"sweep={sweep.value} has no {wanted}.")


def _point(composer: Composer, settings: tuple[Setting, ...]) -> Point:
    typed = (without_secret_value(f"{each.key}={each.value}").partition("=") for each in settings)
    shown = {key: value for key, _, value in typed}
    try:
        config = composer.compose(settings)
        if config["sweep"]["points"]:
            raise BadInput("a sweep is chosen on the command line, with sweep=NAME.")
        return Point(shown, request_of(config))
    except BadInput as error:
        return Point(shown, refusal=without_secrets(str(error)))
