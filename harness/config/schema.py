"""The config's typed schema, made from the Request so that the two cannot drift apart."""

import dataclasses
import functools
import typing
from typing import Any

from hydra.core.config_store import ConfigStore

from harness.core.codec import encode
from harness.core.datasheets import datasheets
from harness.core.request import Request
from harness.core.settings import field_of

GROUPS = ("task", "hardware", "incumbent", "candidate", "timer", "gate", "env", "preset", "sweep")
# As in Hydra's manual. Without the plus, it is the key that names MLflow's experiment.
EXPERIMENT = "+experiment"


@dataclasses.dataclass
class _Sweep:
    points: list[str] = dataclasses.field(default_factory=list)


def type_of(key: str) -> Any:
    """Returns the type of a config key, or None for an unknown key."""
    field = field_of(key)
    if field is None:
        return None
    return field.kind if key == field.key else typing.get_args(field.kind)[1]


@functools.cache
def register() -> None:
    store = ConfigStore.instance()
    sweep = ("sweep", _Sweep, dataclasses.field(default_factory=_Sweep))
    store.store(name="schema", node=_mutable(Request, [sweep]))
    store.store(group="hydra/launcher", name="slurm", node={})  # for an experiment file to choose
    for name, hardware in datasheets().items():
        store.store(group="hardware", name=name, node=encode(hardware))


def _mutable(kind: type, more: list[Any]) -> type:
    """Returns a mutable twin of a dataclass, since OmegaConf cannot merge into a frozen one."""
    hints, fields = typing.get_type_hints(kind), []
    for each in dataclasses.fields(kind):
        hint = hints[each.name]
        origin = typing.get_origin(hint)
        if dataclasses.is_dataclass(hint):
            hint = factory = _mutable(typing.cast(type, hint), [])
        elif origin is tuple:
            hint, factory = list[str], list
        elif origin is dict:
            hint, factory = dict[str, Any], dict  # null takes a key out
        else:
            fields.append((each.name, hint, each.default))
            continue
        fields.append((each.name, hint, dataclasses.field(default_factory=factory)))
    return dataclasses.make_dataclass(kind.__name__, [*fields, *more])
