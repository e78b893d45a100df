"""Hydra's own views of the config: --cfg job, --info and shell completion."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from harness.config.composing import Composer, explaining, open_composer
from harness.config.overrides import Setting
from harness.config.points import combinations_of
from harness.system.errors import BadInput


def config_text(
    arguments: Sequence[str], config_dir: Path | None, kind: str, package: str | None, resolve: bool
) -> str:
    """Returns the composed config as YAML.

    `kind` is job, hydra or all. Hydra's own keys among the arguments are Hydra's to read.
    """
    with _opened(arguments, config_dir) as (composer, settings, own):
        job, section = composer.unresolved(settings)
        section = composer.section_for(own) if own else section
        values: Any = {} if kind == "hydra" else OmegaConf.to_container(job, resolve=resolve)
        if kind != "job":
            values["hydra"] = OmegaConf.to_container(section, resolve=False, enum_to_str=True)
        for part in (package or "_global_").removeprefix("_global_").split("."):
            if part and not (isinstance(values, dict) and part in values):
                raise BadInput(f"--package {package} is not in the config.")
            values = values[part] if part else values
        if not isinstance(values, dict | list):
            return f"{values}\n"
        return (f"# @package {package}\n" if package else "") + OmegaConf.to_yaml(values)


def print_info(arguments: Sequence[str], config_dir: Path | None, kind: str) -> None:
    with _opened(arguments, config_dir) as (composer, settings, own):
        overrides = [each for setting in settings for each in setting.overrides]
        # Hydra would take the key for the group of that name.
        overrides = [each for each in overrides if not each.startswith("++experiment=")]
        root = logging.getLogger()
        before = list(root.handlers), root.level
        try:
            _hydra().show_info(kind, "config", [composer.search, *overrides, *own])
        finally:
            root.handlers[:], root.level = before


def complete(arguments: Sequence[str]) -> None:
    """Installs shell completion, or answers the shell's query."""
    with open_composer(None), explaining():
        _hydra().shell_completion("config", list(arguments))


def _hydra() -> Any:
    return GlobalHydra.instance().hydra


@contextlib.contextmanager
def _opened(
    arguments: Sequence[str], config_dir: Path | None
) -> Iterator[tuple[Composer, Sequence[Setting], list[str]]]:
    own = [each for each in arguments if each.lstrip("+").startswith(("hydra/", "hydra."))]
    with open_composer(config_dir) as composer, explaining():
        rest = [each for each in arguments if each not in own]
        yield composer, combinations_of(composer.choices, rest, multirun=False)[0], own
