"""Has Hydra compose one config, and turns it into a Request."""

import contextlib
import copy
import dataclasses
import functools
import shutil
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from harness.analysis.gates.tables import shipped_tables
from harness.config.folders import BUILT_IN, choices_in, staged
from harness.config.overrides import Setting
from harness.config.schema import EXPERIMENT, GROUPS, register
from harness.config.text import quoted
from harness.core.codec import decode, encode, flatten
from harness.core.dtypes import parse_dtype
from harness.core.meaning import Syntax
from harness.core.request import (
    MODEL_TASKS,
    TRACE,
    Candidate,
    Request,
    require_extra_name,
    split_function,
    split_module,
)
from harness.core.settings import Field, fields, values_of
from harness.system.errors import BadInput
from harness.system.files import absolute, task_name
from harness.system.limits import require_small
from harness.system.secrets import holds_token, without_secrets

Config = dict[str, Any]
# For each choice from the groups: the config before any override, without and with `hydra`.
Bases = dict[tuple[str, ...], tuple[DictConfig, DictConfig]]


class Composer:
    def __init__(self, user_folder: Path, bases: Bases) -> None:
        self.choices = choices_in(BUILT_IN, user_folder)
        self.search = f"hydra.searchpath=[{quoted(f'file://{BUILT_IN}')}]"
        self._bases = bases

    def compose(self, settings: Sequence[Setting]) -> Config:
        overrides = [each for setting in settings for each in setting.overrides]
        with explaining():
            own, section = self.unresolved(settings)
            chosen = dict(section.runtime.choices)
            config: Any = OmegaConf.to_container(own, resolve=True, throw_on_missing=True)
            # A preset or an experiment may list incumbents, too.
            if chosen["preset"] or chosen.get("experiment"):
                incumbent = config["incumbent"]
                usual = self._base((f"incumbent={quoted(chosen['incumbent'])}",))[0].incumbent
                if incumbent["name"] == usual.name and incumbent["names"] != list(usual.names):
                    incumbent["name"] = ",".join(incumbent["names"])
        _name_choices(config, chosen, {setting.key for setting in settings}, overrides)
        return dict(config)

    def unresolved(self, settings: Sequence[Setting]) -> tuple[DictConfig, Any]:
        """Returns the job's config with its interpolations, and the section `hydra`."""
        overrides = [each for setting in settings for each in setting.overrides]
        groups = tuple(e for e in overrides if e.partition("=")[0] in (*GROUPS, EXPERIMENT))
        base, whole = self._base(groups)
        own = copy.deepcopy(base)
        values = OverridesParser.create().parse_overrides([o for o in overrides if o not in groups])
        ConfigLoaderImpl._apply_overrides_to_config(values, own)
        HydraConfig.instance().set_config(whole)  # for ${hydra:...}
        return own, whole.hydra

    def section_for(self, plugins: Sequence[str]) -> Any:
        """Returns the section `hydra`, with these choices from its own groups and nothing else."""
        return self._base(tuple(plugins))[1].hydra

    def _base(self, groups: tuple[str, ...]) -> tuple[DictConfig, DictConfig]:
        """Composes these choices once, and returns the config without and with the section `hydra`.

        Choosing from groups is the slow part of composing, and a sweep's points share it.
        """
        if groups not in self._bases:
            whole = hydra.compose("config", [self.search, *groups], return_hydra_config=True)
            own = copy.deepcopy(whole)
            with open_dict(own):
                del own["hydra"]
            self._bases[groups] = own, whole
        return self._bases[groups]


@functools.cache
def _built_in_bases() -> Bases:
    """Returns the process's cache of configs that were composed from built-in files alone.

    The built-in files do not change, so a process composes each of these once.
    """
    return {}


@contextlib.contextmanager
def open_composer(config_dir: Path | None) -> Iterator[Composer]:
    register()
    # The caller may be a Hydra application itself, and Hydra keeps one global instance.
    theirs = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    GlobalHydra.instance().clear()
    try:
        with (
            staged(config_dir) as user_folder,
            # Hydra looks here first, and then in the built-in folder.
            hydra.initialize_config_dir(
                str(user_folder if config_dir else BUILT_IN), version_base="1.3"
            ),
        ):
            yield Composer(user_folder, {} if config_dir else _built_in_bases())
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = theirs


def request_of(config: Config) -> Request:
    """Turns a composed config into a Request. It settles the values of `config` in place."""
    for each in fields():
        section, _, name = each.key.rpartition(".")
        values = config[section] if section else config
        is_trace = each.key == "task.path" and values["name"] == TRACE  # it has a limit of its own
        values[name] = str(absolute(values[name])) if is_trace else _settled(each, values[name])
    config["incumbent"] = _incumbent(config["incumbent"])
    task, env = config["task"], config["env"]
    task["dtype"] = task["dtype"] and parse_dtype(task["dtype"])
    task["model"] = _model(task)
    env["python"] = env["python"] and _interpreter(env["python"])
    env["packages"] = [_package(each) for each in env["packages"]]
    env["inductor"] = flatten(env["inductor"])
    config["candidate"], config["gate"] = _candidate(config["candidate"]), _gate(config["gate"])
    request = decode(Request, config)
    for key, value in values_of(request).items():
        if holds_token(f"{key} {value}"):
            raise BadInput(
                f"{without_secrets(key)} holds a credential, and it would be logged. Export it in "
                "the shell, from where workers inherit it."
            )
    return request


def _settled(field: Field, value: Any) -> Any:
    if field.meaning.syntax is Syntax.FILE and value:
        require_small(absolute(value))
        return str(absolute(value))
    if field.kind == dict[str, float]:
        return {k: _number(f"{field.key}.{k}", e) for k, e in value.items() if e is not None}
    if field.kind != dict[str, str]:
        return value
    given = {name: each for name, each in flatten(value).items() if each is not None}
    if listed := [name for name, each in given.items() if isinstance(each, list)]:
        raise BadInput(f"{field.key}.{listed[0]} was read as a list. Put its value in quotes.")
    return {name: str(each) for name, each in given.items()}


def _number(key: str, value: Any) -> float:
    """Returns a value of a dict as a number, since the schema cannot type it and allow null."""
    if type(value) in (int, float):
        return typing.cast(float, value)
    try:
        return float(str(value))
    except ValueError:
        raise BadInput(f"{key} must be a number, not {value!r}.") from None


def _model(task: Config) -> str | None:
    """Returns `task.model`, as an absolute path if it names a local folder."""
    if task["name"] not in MODEL_TASKS or task["path"] or task["expr"]:
        if task["model"] or task["phase"] not in ("prefill", "train") or task["remote_code"]:
            keys = "task.model, task.remote_code and task.phase=decode"
            raise BadInput(f"{keys} go with task=hf or timm.")
        if task["phase"] == "train" and task["backward"]:
            raise BadInput("task.phase=train times both passes, and task.backward one. Choose.")
        return None
    if not task["model"]:
        raise BadInput(f"task={task['name']} needs task.model.")
    path = absolute(task["model"])
    is_local = task["name"] == "hf" and (path.exists() or task["model"].startswith(("/", ".", "~")))
    if not is_local:
        return str(task["model"])
    return str(path.parent if path.name == "config.json" else path)


def _incumbent(incumbent: Config) -> Config:
    """Returns the section `incumbent`, with absolute paths, and without the user's own in `names`.

    The user's own are always timed, so naming them among the rest adds nothing.
    """
    extra = {}
    for name, reference in incumbent["extra"].items():
        require_extra_name(name)
        if not split_module(reference):
            path, named = _kernel_file(f"incumbent.extra.{name}", reference)
            reference = f"{path}{named}"
        extra[name] = reference
    if not (incumbent["names"] or extra or incumbent["name"] == "none"):
        raise BadInput("incumbent.names is empty.")
    return incumbent | {"names": [n for n in incumbent["names"] if n not in extra], "extra": extra}


def _kernel_file(key: str, text: str) -> tuple[Path, str]:
    """Splits FILE or FILE:NAME into the absolute path, and ":NAME" if it has that."""
    file, function = split_function(text)
    if not file:
        raise BadInput(f"{key} is empty.")
    require_small(absolute(file))
    return absolute(file), f":{function}" if function else ""


def with_candidate(request: Request, reference: str) -> Request:
    """Returns the request with another kernel in its candidate's place, and the same settings."""
    candidate = _candidate(encode(request.candidate) | {"path": reference, "name": ""})
    return dataclasses.replace(request, candidate=decode(Candidate, candidate))


def _candidate(candidate: Config) -> Config:
    if candidate["path"] is None:
        return candidate
    if split_module(candidate["path"]):
        return candidate | {"name": candidate["name"] or candidate["path"]}
    path, named = _kernel_file("candidate.path", candidate["path"])
    return candidate | {"path": f"{path}{named}", "name": candidate["name"] or path.stem + named}


def _gate(gate: Config) -> Config:
    table = gate["table"]
    return gate | {"table": table if table in (None, *shipped_tables()) else str(absolute(table))}


def _interpreter(text: str) -> str:
    """Returns the absolute path of the interpreter that `env.python` names.

    Links stay as they are: a virtual environment's python is one.
    """
    path = Path(text if "/" in text else shutil.which(text) or text).expanduser().absolute()
    return str(path / "bin" / "python" if path.is_dir() else path)


def _package(text: str) -> str:
    """Returns a requirement, with a local wheel or folder made absolute.

    A bare name is never a path.
    """
    is_path = "://" not in text and ("/" in text or text == "." or text.endswith(".whl"))
    return str(absolute(text)) if is_path else text


def _name_choices(
    config: Config, chosen: dict[str, Any], keys: set[str], overrides: list[str]
) -> None:
    """Gives each section the name that was chosen for it, whatever its file inherits.

    A run is logged under these names.
    """
    config["preset"] = chosen["preset"]
    for group in ("hardware", "env"):
        if f"{group}.name" not in keys:
            config[group]["name"] = chosen[group]
    if chosen["gate"] != "none":
        config["gate"]["name"] = chosen["gate"]
    if chosen["candidate"] == "challenger" and config["candidate"]["path"] is not None:
        raise BadInput("choose one of candidate=challenger and candidate.path.")
    incumbent, task = config["incumbent"], config["task"]
    if any(each.startswith("incumbent.names=") for each in overrides):
        incumbent["name"] = ",".join(incumbent["names"])
    incumbent["name"] = incumbent["name"] or chosen["incumbent"]
    if task["expr"] is not None:
        if task["path"] or ("task" in keys and chosen["task"] != "expr" and "task.expr" in keys):
            raise BadInput("task.expr goes with task=expr, and with no other task.")
        if "task.expr" in keys and "task.name" not in keys:
            task["name"] = "expr"
    elif chosen["task"] == "expr":
        raise BadInput("task=expr needs task.expr and task.inputs.")
    if task["name"] == TRACE:
        if not task["path"]:
            raise BadInput("task=trace needs task.path, the file that torch.profiler wrote.")
        return
    if task["path"] is None and not task["name"]:
        raise BadInput(f"task={chosen['task']} names no task, so task.path is required.")
    if task["path"] is not None and "task.name" not in keys:
        if "task" in keys and "task.path" in keys and task["name"]:
            raise BadInput(f"task={chosen['task']} is built in. Use task=file with task.path.")
        if not task["path"]:
            raise BadInput("task.path is empty.")
        if "task.path" in keys or not task["name"]:
            task["name"] = task_name(absolute(task["path"]))


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except MissingMandatoryValue as error:
        raise BadInput(f"{error.full_key} is required. Add {error.full_key}=VALUE.") from error
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        cause = error.__cause__ or error
        # OmegaConf ends its messages with indented lines about its own types.
        lines = [line for line in str(cause).splitlines() if not line.startswith(" ")]
        said = " ".join(lines[:2]).strip()
        key = getattr(cause, "full_key", None)
        raise BadInput(f"{key}: {said}" if key else said) from error
