"""Rewrites what a person typed into overrides that Hydra cannot misread."""

import fnmatch
import glob
import itertools
import re
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from harness.config.schema import EXPERIMENT, GROUPS, type_of
from harness.config.text import inside, quoted, split_commas, unquoted
from harness.core.datasheets import match_hardware
from harness.core.meaning import Syntax
from harness.core.request import MODEL_TASKS, require_extra_name, split_function
from harness.core.settings import fields, meaning_of
from harness.system.errors import BadInput, unknown
from harness.system.limits import MOST_POINTS, require_few_points

_OPTIONAL_GROUPS = ("preset", "sweep")
_FUNCTION = re.compile(r"(range|interval|sort|shuffle|tag|int|float|str|bool)\(.*\)")

Choices = dict[str, list[str]]  # for each group


@dataclass(frozen=True)
class Setting:
    """One value of one key."""

    key: str
    value: str  # as the user would write it
    overrides: tuple[str, ...]  # for Hydra


def settings_of(argument: str, choices: Choices, multirun: bool) -> list[Setting]:
    """Returns one Setting for each value that the argument sweeps over."""
    key, equals, text = argument.partition("=")
    # Without experiment files, release 0.1 took this for the key.
    if key.strip() == EXPERIMENT and choices.get("experiment"):
        return _single(
            argument, _group(EXPERIMENT, text.strip(), choices["experiment"], []), multirun
        )
    key = key.strip().lstrip("+")
    if key.startswith("~"):
        raise BadInput(f"{argument}: a key cannot be removed. Give it another value, or null.")
    if not equals:
        hint = f" Did you mean task={key}?" if key in choices["task"] else ""
        if key.endswith((".json.gz", "trace.json")):
            hint = f" For a profiler's trace, type: harness rank task=trace task.path={key}"
        if not hint and Path(key).exists():
            hint = f" For a task, type task=file task.path={key}. For a kernel, candidate={key}."
        raise BadInput(f"{argument!r} is not of the form key=value.{hint}")
    if key == "candidate" and set(".:") & set(text):  # no choice has these, and every kernel has
        key = "candidate.path"
    kind = type_of(key)
    if key in GROUPS:
        settings = _group(key, text.strip(), choices[key], choices.get(f"{key}.extra", []))
    elif kind is None:
        shapes = [f"task.{key}"] if key.startswith("shape.") else []
        raise unknown("key", key, [*GROUPS, *(each.key for each in fields()), *shapes])
    elif kind in (str, str | None):
        optional = kind is not str or key.startswith("incumbent.extra.")
        settings = _texts(key, text, multirun, optional)
    elif kind == tuple[str, ...]:
        settings = [_list(key, each) for each in split_commas(text)]
    elif kind == dict[str, str]:
        settings = [_dict(key, each) for each in split_commas(text)]
    else:
        settings = _values(key, text, kind)
    return _single(argument, settings, multirun)


def _single(argument: str, settings: list[Setting], multirun: bool) -> list[Setting]:
    """Returns the settings, or raises BadInput for none, or for several outside a sweep."""
    key, _, text = argument.partition("=")
    if not settings:
        raise BadInput(f"{argument} matches nothing.")
    if len(settings) > 1 and not multirun:
        several = f", or write {key}=[{text}] for one run" if key == "incumbent" else ""
        raise BadInput(f"{argument} names several values. Add -m to sweep over them{several}.")
    return settings


def extra_names(arguments: Sequence[str]) -> list[str]:
    """Returns the names of the user's own incumbents that these arguments define."""
    typed = [each for each in arguments if re.match(r"\+*incumbent\.extra\b.*=", each)]
    settings = [setting for each in typed for setting in settings_of(each, {"task": []}, True)]
    keys = [each.partition("=")[0] for setting in settings for each in setting.overrides]
    names = [key.removeprefix("++incumbent.extra.") for key in keys]
    for name in names:
        require_extra_name(name)
    return names


def _alternatives(key: str, text: str) -> list[str]:
    """Returns the values of a key that holds text."""
    if _is_sweep_function(text):
        _require_numbers_as_typed(key, text)
        values, escape = _swept(key, text), r"\\(.)"
    else:
        values, escape = inside(text, "choice(", ")") or split_commas(text), r"\\(,)"
    return [re.sub(escape, r"\1", each) if each == unquoted(each) else each for each in values]


def _is_sweep_function(text: str) -> bool:
    try:
        return bool(_FUNCTION.fullmatch(text) and parsed("x", text).is_sweep_override())
    except BadInput:
        return False  # text with brackets, such as range(small)


def _require_numbers_as_typed(key: str, text: str) -> None:
    for word in re.findall(r"[(,]\s*(\d[\w.]*)\s*(?=[,)])", text):
        if (read := str(parsed(key, word).value())) != word:
            raise BadInput(f"in {key}={text}, Hydra reads {word} as {read}. Put it in quotes.")


def _group(group: str, text: str, names: list[str], extra: list[str]) -> list[Setting]:
    settings = []
    # These are no task until they are given a model or a file.
    matched = [name for name in names if not (group == "task" and name in (*MODEL_TASKS, "trace"))]
    for each in _alternatives(group, text):
        items = [each] if each in extra and each not in names else inside(each, "[", "]")
        if items is not None and group == "incumbent":
            settings.append(_incumbents([_choice(group, item, names + extra) for item in items]))
            continue
        if (patterns := inside(each, "glob(", ")")) is not None:
            chosen = _globbed(patterns, matched)
        elif "*" in each:
            chosen = fnmatch.filter(matched, each)
        else:
            chosen = [_choice(group, each, names)]
        settings += [Setting(group, name, _selecting(group, name)) for name in chosen]
    return settings


def _selecting(group: str, name: str) -> tuple[str, ...]:
    return () if name == "null" else (f"{group}={quoted(name)}",)


def _globbed(patterns: list[str], names: list[str]) -> list[str]:
    glob = parsed("x", f"glob({','.join(patterns)})").value()
    return list(glob.filter(names))


def _choice(group: str, text: str, names: list[str]) -> str:
    name = unquoted(text)
    if name in names or (name == "null" and group in _OPTIONAL_GROUPS):
        return name
    if group == "hardware":
        return match_hardware(name, names)
    if (plain := name.lower().replace("-", "_")) in names:
        return plain
    if group == "task" and Path(name).suffix == ".py":
        raise BadInput(f"a task file is run with: task=file task.path={name}")
    raise unknown(group.lstrip("+"), name, names)


def _incumbents(names: list[str]) -> Setting:
    if not names:
        raise BadInput("incumbent=[] names no incumbent. To time none, write incumbent=none.")
    listed = ",".join(dict.fromkeys(names))
    overrides = f"incumbent.name={quoted(listed)}", f"incumbent.names=[{listed}]"
    return Setting("incumbent", f"[{listed}]", overrides)


def _texts(key: str, text: str, multirun: bool, optional: bool) -> list[Setting]:
    syntax = meaning_of(key).syntax
    is_path = syntax in (Syntax.PATH, Syntax.FILE)
    splits = multirun or syntax is Syntax.WORD
    if is_path and Path(split_function(text)[0]).exists():
        splits = False
    # A comma in a lambda's parameters, or between an expression's outputs, is no sweep.
    if syntax is Syntax.CODE and text[:1] not in "'\"":
        splits = False
    settings = []
    for each in _alternatives(key, text) if splits else [text]:
        if optional and each == "null":
            settings.append(Setting(key, each, (f"++{key}=null",)))
            continue
        values = _files(each) if is_path else [unquoted(each)]
        settings += [Setting(key, value, (f"++{key}={quoted(value)}",)) for value in values]
    return settings


def _files(text: str) -> list[str]:
    if named := re.fullmatch(r"(glob\(.*\))(:.+)", text):
        return [path + named[2] for path in _files(named[1])]
    patterns = inside(text, "glob(", ")")
    if patterns is None and ("*" not in text or Path(unquoted(text)).exists()):
        return [unquoted(text)]
    return [
        ":".join(filter(None, [path, function]))
        for pattern, function in (split_function(unquoted(each)) for each in patterns or [text])
        for path in sorted(glob.glob(str(Path(pattern).expanduser()), recursive=True))  # noqa: PTH207
    ]


def _list(key: str, text: str) -> Setting:
    listed = inside(text, "[", "]")
    items: list[str] = []
    for item in map(unquoted, [text] if listed is None else listed):
        if items and re.match(r"[<>=!~]", item):
            items[-1] += f",{item}"  # the second half of numpy>=1,<3
        else:
            items.append(item)
    return Setting(key, text, (f"{key}=[{','.join(map(quoted, items))}]",))


def _dict(key: str, text: str) -> Setting:
    items = inside(text, "{", "}")
    if items is None or not all(re.match(r"\w+\s*:", item) for item in items):
        raise _not_a_dict(key)
    pairs = (item.partition(":") for item in items)
    overrides = (f"++{key}.{k.strip()}={quoted(unquoted(v.strip()))}" for k, _, v in pairs)
    return Setting(key, text, tuple(overrides))


def _swept(key: str, text: str) -> list[str]:
    override = parsed(key, text)
    if override.is_interval_sweep() or (override.is_sweep_override() and text.startswith("glob(")):
        raise BadInput(f"{key}={text} has no list of values. Use a,b,c or range(start,stop,step).")
    every = override.sweep_string_iterator() if override.is_sweep_override() else [text]
    values = list(itertools.islice(every, MOST_POINTS + 1))
    require_few_points(len(values))
    return values


def _values(key: str, text: str, kind: Any) -> list[Setting]:
    values = _swept(key, text)
    if typing.get_origin(kind) is dict and not all(each.startswith("{") for each in values):
        raise _not_a_dict(key)
    return [Setting(key, value, (f"++{key}={value}",)) for value in values]


def _not_a_dict(key: str) -> BadInput:
    return BadInput(
        f"write {key}.NAME=VALUE, or '{key}={{NAME:VALUE,NAME:VALUE}}' in quotes, "
        "without which the shell takes the braces."
    )


def parsed(key: str, text: str) -> Any:
    try:
        return OverridesParser.create().parse_override(f"{key}={text}")
    except HydraException as error:
        cause = str(error).partition("\n")[0]
        raise BadInput(f"cannot read {key}={text}: {cause}") from error
