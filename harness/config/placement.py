"""Where points are measured. None of it changes a figure, so none of it is in a Request."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.system.errors import BadInput, unknown
from harness.system.secrets import without_secrets

_SLURM = ("slurm", "submitit_slurm")
_OF_PLUGINS = ("hydra/launcher", "hydra.launcher.", "hydra/sweeper", "hydra.sweeper.")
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
    # The words for a plug-in of Hydra's, beginning with its choice. Empty without one.
    launcher: tuple[str, ...] = ()
    sweeper: tuple[str, ...] = ()


def split_placement(
    arguments: Sequence[str], searches: bool = False
) -> tuple[Placement, list[str]]:
    """Splits arguments into where to measure and what to measure. A sweeper needs `searches`."""
    given, typed, rest = dict[str, str](), dict[str, str](), list[str]()
    for argument in arguments:
        key, equals, value = argument.partition("=")
        key = key.strip().lstrip("+")
        if equals and (key in ("devices", "resume") or key.startswith(_OF_PLUGINS)):
            given[key], typed[key] = value.strip().strip("'\""), argument
        else:
            rest.append(argument)
    words = tuple(word for key, word in typed.items() if key != "resume" and "sweeper" not in key)
    sweeper = _plugin("sweeper", given, typed)
    if sweeper and not searches:
        raise BadInput("hydra/sweeper does not apply to this command.")
    on_slurm = given.get("hydra/launcher") in _SLURM
    launcher = () if on_slurm else _plugin("launcher", given, typed)
    options = {k.removeprefix(_PREFIX): v for k, v in given.items() if k.startswith(_PREFIX)}
    slurm = dict(_setting(*each) for each in options.items()) if on_slurm else None
    if (devices := given.get("devices")) is not None:
        if on_slurm:
            raise BadInput("Slurm gives each job its GPU. Leave out devices=.")
        if launcher:
            raise BadInput(f"choose one of devices= and {launcher[0]}.")
        devices = _devices(devices)
    return Placement(words, devices, slurm, given.get("resume"), launcher, sweeper), rest


def _plugin(kind: str, given: dict[str, str], typed: dict[str, str]) -> tuple[str, ...]:
    name = given.get(f"hydra/{kind}", "basic")
    own = [key for key in typed if key.startswith((f"hydra.{kind}.", f"hydra/{kind}/"))]
    if own and name == "basic":
        example = "slurm" if kind == "launcher" else "optuna"
        raise BadInput(f"{min(own)} goes with hydra/{kind}={example}, or another {kind}.")
    for key in own:
        if without_secrets(given[key]) != given[key] and kind == "launcher":
            raise BadInput(f"{key} holds a credential, and it would be stored.")
    return () if name == "basic" else (f"hydra/{kind}={name}", *map(typed.__getitem__, own))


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
