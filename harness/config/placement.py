"""Where points are measured. None of it changes a figure, so none of it is in a Request."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.system.errors import BadInput, unknown
from harness.system.secrets import without_secrets

_LAUNCHERS = {"basic": False, "slurm": True, "submitit_slurm": True}
_PREFIX = "hydra.launcher."
# Under the names that Hydra's own submitit launcher has for them.
_NUMBERS = ("timeout_min", "gpus_per_node", "cpus_per_task", "mem_gb", "array_parallelism")
_TEXTS = ("partition", "account", "qos", "constraint", "gres", "exclude", "comment", "setup")
_ANY_OPTION = re.compile(r"additional_parameters\.[a-z][\w-]*")


@dataclass(frozen=True)
class Placement:
    words: tuple[str, ...] = ()  # as they were typed, without resume=
    devices: str | None = None  # "all", or numbers with commas
    slurm: dict[str, Any] | None = None  # its settings, if it is used
    resume: str | None = None


def split_placement(arguments: Sequence[str]) -> tuple[Placement, list[str]]:
    """The Launch, and the arguments that are left for Hydra."""
    given, words, rest = dict[str, str](), list[str](), list[str]()
    for argument in arguments:
        key, equals, value = argument.partition("=")
        key = key.strip().lstrip("+")
        if equals and (key in ("devices", "resume", "hydra/launcher") or key.startswith(_PREFIX)):
            given[key] = value.strip().strip("'\"")
            if key != "resume":
                words.append(argument)
        else:
            rest.append(argument)
    launcher = given.pop("hydra/launcher", "basic")
    if launcher not in _LAUNCHERS:
        raise unknown("launcher", launcher, ("basic", "slurm"))
    resume, devices = given.pop("resume", None), given.pop("devices", None)
    slurm = dict(_setting(key.removeprefix(_PREFIX), value) for key, value in given.items())
    if slurm and not _LAUNCHERS[launcher]:
        raise BadInput(f"{min(given)} goes with hydra/launcher=slurm.")
    if devices is not None and _LAUNCHERS[launcher]:
        raise BadInput("Slurm gives each job its GPU. Leave out devices=.")
    devices = devices if devices is None else _devices(devices)
    return Placement(tuple(words), devices, slurm if _LAUNCHERS[launcher] else None, resume), rest


def _devices(text: str) -> str:
    listed = text.lower().replace(" ", "").removeprefix("[").removesuffix("]")
    if listed == "all":
        return listed
    if not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4})*", listed):
        raise BadInput(f"devices is all, or numbers such as 0,1. It is not {text!r}.")
    return ",".join(dict.fromkeys(str(int(each)) for each in listed.split(",")))


def _setting(key: str, value: str) -> tuple[str, Any]:
    if key in _NUMBERS:
        if not re.fullmatch("[0-9]{1,9}", value) or not (int(value) or key == "gpus_per_node"):
            raise BadInput(f"{_PREFIX}{key} must be a whole number above zero, not {value!r}.")
        return key, int(value)
    if key not in _TEXTS and not _ANY_OPTION.fullmatch(key):
        raise unknown("key", _PREFIX + key, (_PREFIX + each for each in (*_NUMBERS, *_TEXTS)))
    if without_secrets(value) != value:
        raise BadInput(
            f"{_PREFIX}{key} holds a credential, and it would be stored. Export it in the shell, "
            "from where jobs inherit it."
        )
    if "\n" in value and key != "setup":
        raise BadInput(f"{_PREFIX}{key} must be one line.")
    return key, value
