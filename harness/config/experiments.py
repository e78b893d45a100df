"""What an experiment file says under `hydra`, as the words that a person would type for it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import OmegaConf

from harness.config.composing import explaining, open_composer
from harness.config.overrides import settings_of
from harness.config.schema import EXPERIMENT
from harness.core.codec import flatten
from harness.system.errors import BadInput

_PLUGINS = ("launcher", "sweeper")


def with_experiment(
    arguments: Sequence[str], config_dir: Path | None
) -> tuple[list[str], bool, str | None]:
    """Puts an experiment file's own arguments before the typed ones.

    Also returns whether the file asks for a sweep, and a warning.
    """
    typed = [each for each in arguments if each.partition("=")[0].strip() == EXPERIMENT]
    if not typed:
        return list(arguments), False, None
    with open_composer(config_dir) as composer, explaining():
        if not composer.choices["experiment"]:
            said = "no --config-dir has a folder experiment/, so it only names MLflow's experiment."
            return list(arguments), False, f"{typed[-1]}: {said}"
        asked = []
        for setting in settings_of(typed[-1], composer.choices, multirun=True):
            section = composer.unresolved([setting])[1]
            chosen = [f"hydra/{e}={section.runtime.choices[f'hydra/{e}']}" for e in _PLUGINS]
            usual = composer.section_for(chosen)
            asked.append((_words(section, usual, chosen), section.mode == RunMode.MULTIRUN))
    if any(each != asked[0] for each in asked):
        raise BadInput(f"the files of {typed[-1]} differ under hydra. Run them one at a time.")
    return [*asked[0][0], *arguments], asked[0][1], None


def _words(section: Any, usual: Any, chosen: list[str]) -> list[str]:
    words = [each for each in chosen if not each.endswith("=basic")]
    for plugin in _PLUGINS:
        own, defaults = (_values(each[plugin]) for each in (section, usual))
        for key, value in own.items():
            if key.startswith("params."):
                words.append(f"{key.removeprefix('params.')}={value}")
            elif value != defaults.get(key):
                text = value if isinstance(value, str) else json.dumps(value)
                words.append(f"hydra.{plugin}.{key}={text}")
    return words


def _values(node: Any) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(node, enum_to_str=True)
    return flatten(values)
