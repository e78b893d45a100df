"""Runs Hydra's sweeper and launcher plug-ins, such as Optuna's and joblib's."""

import contextlib
import logging
import math
import queue
import re
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from harness.config.composing import explaining, open_composer
from harness.config.overrides import parsed, settings_of
from harness.config.schema import type_of
from harness.config.text import quoted
from harness.system.errors import BadInput, Failure, explain

# Hydra would log to standard output, and leave a folder for each job.
_QUIET = "hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null"
# Each of joblib's processes keeps a torch of its own, and by default there is one for each core.
_DEFAULTS = {
    "hydra/launcher=joblib": ["hydra.launcher.n_jobs=2"],
    "hydra/sweeper=optuna": ["hydra.sweeper.n_jobs=1", "hydra.sweeper.max_failure_rate=1.0"],
}
Batch = Sequence[Sequence[str]]  # each job's overrides


@dataclass(frozen=True)
class Space:
    """What a sweeper searches."""

    fixed: list[str]
    dimensions: list[str]  # in Hydra's grammar
    example: list[str]  # one value of each


def space_of(arguments: Sequence[str], config_dir: Path | None) -> Space:
    space = Space([], [], [])
    with open_composer(config_dir) as composer:
        for argument in arguments:
            key, _, text = argument.partition("=")
            if text.startswith(("interval(", "range(", "int(", "float(", "tag(")):
                override = parsed(key, text)
                if override.is_interval_sweep() or override.is_range_sweep():
                    space.dimensions.append(_dimension(key.lstrip("+"), text, override.value()))
                    space.example.append(f"{key}={override.value().start}")
                    continue
            values = [each.value for each in settings_of(argument, composer.choices, True)]
            if len(values) == 1:
                space.fixed.append(argument)
            else:
                space.dimensions.append(
                    f"{key.lstrip('+')}=choice({','.join(map(quoted, values))})"
                )
                space.example.append(f"{key}={values[0]}")
    if not space.dimensions:
        raise BadInput("there is nothing to search. Give a key a,b,c, a range() or an interval().")
    return space


def _dimension(key: str, text: str, sweep: Any) -> str:
    """Returns a range or an interval in the form that means the same to the sweeper."""
    if text.startswith("range(") and isinstance(sweep.start + sweep.step, int):
        if not (values := range(sweep.start, math.ceil(sweep.stop), sweep.step)):
            raise BadInput(f"{key}={text} has no values.")
        # The sweeper includes a range's end.
        return f"{key}=range({min(values)},{max(values)},{abs(sweep.step)})"
    if re.fullmatch(r"interval\( *-?\d+ *, *-?\d+ *\)", text) and (
        key.startswith("task.shape.") or type_of(key) in (int, int | None)
    ):
        return f"{key}=int({text})"
    return f"{key}={text}"


def plugin_settings(words: Sequence[str]) -> Any:
    """Returns the `hydra` section that these words compose to."""
    with _composed(words) as (config, _):
        return config.hydra


def proposals(words: Sequence[str], space: Space) -> Generator[Batch, list[float | None], None]:
    """Yields the sweeper's batches. Send it each one's objectives."""
    from hydra_plugins.harness_launcher import HarnessLauncher

    asked: queue.Queue[Batch | BaseException | None] = queue.Queue()
    told: queue.Queue[list[float | None] | None] = queue.Queue()

    def measure(batch: Batch) -> list[float | None]:
        asked.put(batch)
        if (values := told.get()) is None:
            raise SystemExit
        return values

    def search(sweeper: Any) -> None:
        try:
            sweeper.sweep(space.dimensions)
            asked.put(None)
        except BaseException as error:
            # Optuna's sweeper raises when the last trial of a grid has failed, or all have.
            is_over = re.search("`Study.stop` is supposed|No trials are completed", str(error))
            asked.put(None if is_over else error)

    Plugins.instance().register(HarnessLauncher)
    target = f"hydra.launcher._target_={HarnessLauncher.__module__}.{HarnessLauncher.__name__}"
    with _composed([*words, target]) as (config, context):
        with explaining():
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=measure, config=config
            )
        for name in ("hydra_plugins", "optuna"):  # the runs say why they failed
            logging.getLogger(name).setLevel(logging.ERROR)
        # A sweeper keeps control until it is done.
        threading.Thread(target=search, args=[sweeper], daemon=True).start()
        try:
            while (batch := asked.get()) is not None:
                if isinstance(batch, BaseException):
                    raise Failure(f"the sweeper stopped: {explain(batch, 300)}") from batch
                told.put((yield batch))
        finally:
            told.put(None)


def launch(words: Sequence[str], indices: Sequence[int], job: Callable[[int], None]) -> None:
    """Has the launcher call `job` with each index, and waits for them all."""
    with _composed(words) as (config, context):
        with explaining():
            launcher = Plugins.instance().instantiate_launcher(
                context, lambda own: job(own.point), config
            )
        try:
            for returned in launcher.launch([[f"+point={each}"] for each in indices], 0):
                _ = returned.return_value  # raises what the job did
        except Exception as error:
            raise Failure(f"the launcher stopped: {explain(error, 300)}") from error


@contextlib.contextmanager
def _composed(words: Sequence[str]) -> Iterator[tuple[DictConfig, HydraContext]]:
    usual = [each for word in words for each in _DEFAULTS.get(word, ())]
    with tempfile.TemporaryDirectory(prefix="harness-hydra-") as folder:
        with open_composer(None), explaining():
            _require_installed(words)
            overrides = [*_QUIET, f"hydra.sweep.dir={quoted(folder)}", *usual, *words]
            config = hydra.compose(None, overrides, return_hydra_config=True)
            OmegaConf.set_readonly(config.hydra, None)
            context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
        yield config, context


def _require_installed(words: Sequence[str]) -> None:
    for group, _, name in (word.partition("=") for word in words):
        if group in ("hydra/launcher", "hydra/sweeper"):
            known = GlobalHydra.instance().config_loader().get_group_options(group)
            if name not in known:
                kind = group.removeprefix("hydra/")
                raise BadInput(
                    f"unknown {kind} {name!r}. Choose from {', '.join(known)}, or install its "
                    "plug-in, such as hydra-joblib-launcher or hydra-optuna-sweeper."
                )
