"""Makes a user's YAML file mean to Hydra what it seems to say, or refuses it."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from harness.config.schema import type_of
from harness.system.errors import BadInput
from harness.system.files import read_text

# An alias can make a small file endless.
_DEEPEST, _MOST_VALUES = 20, 100_000
_GLOBAL = ("preset", "experiment")
_TEXT = (str, str | None, tuple[str, ...])
# YAML reads 010 as 8, and 1:30 as 90.
_ODD_NUMBER = re.compile(r"[-+]?(0[0-9_]+|[0-9_]+(:[0-9.]+)+)")


def staged_text(path: Path) -> str:
    """Returns a YAML file's text, with quotes around each value of a text setting.

    Otherwise 2.10 would become 2.1.
    """
    text = read_text(path)
    named = re.search(r"^#\s*@package\s+(\S+)", text, re.MULTILINE)
    group = path.parent.name
    package = named[1] if named else "_global_" if group in _GLOBAL else "_group_"
    prefix = package.replace("_group_", group).removeprefix("_global_").strip(".")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise BadInput(f"{path} must hold keys and their values.")
        text = _with_quotes(text, list(_limited(_values(root, prefix, path), path)), path)
        yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if isinstance(error, BadInput):
            raise
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        where = f"{path}, line {mark.line + 1}" if mark else path
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else problem
        raise BadInput(f"{where} is not YAML: {cause}.") from error
    # Hydra reads this line only above every other comment, and a preset is useless without it.
    return f"# @package {package}\n{text}" if named or group in _GLOBAL else text


def _values(
    node: yaml.Node, key: str, path: Path, depth: int = 0
) -> Iterator[tuple[str, yaml.Node]]:
    """Yields each scalar, with its dotted key."""
    if depth > _DEEPEST:
        raise BadInput(f"{_place(path, node)} is nested too deeply, or holds itself.")
    if isinstance(node, yaml.ScalarNode):
        yield key, node
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _values(item, key, path, depth + 1)
    else:
        seen = set()
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise BadInput(f"{_place(path, name)}: a key must be a word.")
            if name.value in seen:
                raise BadInput(f"{_place(path, name)} gives {name.value} a second time.")
            seen.add(name.value)
            inner = key if name.value == "<<" else f"{key}.{name.value}".lstrip(".")
            yield from _values(value, inner, path, depth + 1)


def _limited(
    values: Iterator[tuple[str, yaml.Node]], path: Path
) -> Iterator[tuple[str, yaml.Node]]:
    for count, value in enumerate(values):
        if count > _MOST_VALUES:
            raise BadInput(f"{path} holds more than {_MOST_VALUES:,} values.")
        yield value


def _with_quotes(text: str, values: list[tuple[str, yaml.Node]], path: Path) -> str:
    quoted = {}  # by where each ends
    for key, node in values:
        is_one_word = re.fullmatch(r"[^\s']+", node.value)
        if getattr(node, "style", None) or node.tag.endswith(":null") or not is_one_word:
            continue
        # A group's choice, such as hardware: 4090, is text too.
        if type_of(key) in _TEXT or key.startswith(("defaults.", "hydra.sweeper.params.")):
            quoted[node.end_mark.index] = node.value
        elif _ODD_NUMBER.fullmatch(node.value):
            raise BadInput(
                f"{_place(path, node)}: YAML reads {node.value} as another number than it seems. "
                "Write it plainly, or in quotes."
            )
    for end, value in sorted(quoted.items(), reverse=True):
        text = f"{text[: end - len(value)]}'{value}'{text[end:]}"
    return text


def _place(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"
