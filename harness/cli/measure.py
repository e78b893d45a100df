"""The main job: one run, or a sweep."""

import json
import shlex
from argparse import Namespace

from harness.cli.arguments import COMMANDS, Parser
from harness.model.codec import encode
from harness.model.errors import BadInput, unknown

_EXAMPLES = """\
examples:
  harness task=gemm task.shape.m=4096 task.dtype=fp16 'incumbent=[eager,library]'
  harness -m task=rmsnorm task.shape.rows=1024,4096 hardware=h100_sxm,b200
  harness -m task=softmax env.torch=2.12,2.13
  harness sweep=llama3_8b_decode
  harness task=file task.path=my_task.py
  harness task=softmax candidate.path=kernel.py:run gate.reference_us=400

groups: task, hardware, incumbent, candidate, gate, timer, env, preset, sweep.
--cfg prints every key.

commands:
"""


def add_arguments(parser: Parser) -> None:
    parser.description = "Measure how much speed is left in a task after the best standard tools."
    parser.epilog = _EXAMPLES + "\n".join(f"  {k:<10} {v}" for k, v in COMMANDS.items())
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over a,b,c values")
    parser.add_argument("--cfg", action="store_true", help="print the settings, and run nothing")
    parser.add_config_dir()
    parser.add_json()


def run(arguments: Namespace) -> int:
    if not (
        arguments.cfg or any(word.lstrip("+").startswith("env") for word in arguments.overrides)
    ):
        _start_importing_torch()
    # Imported here, so that --help needs none of them.
    from harness.config.points import points_of
    from harness.pipeline.expanding import expanded
    from harness.pipeline.launcher import Launcher
    from harness.pipeline.sweeping import run_sweep
    from harness.report.console import print_json
    from harness.report.listing import print_sweep
    from harness.report.progress import showing_progress
    from harness.report.verdict import print_run

    overrides: list[str] = arguments.overrides
    _require_no_command(overrides)
    points = points_of(overrides, arguments.multirun, arguments.config_dir)
    if arguments.cfg:
        for point in points:
            if point.request is None:
                raise BadInput(point.refusal)
            print(json.dumps(encode(point.request), indent=None if arguments.json else 2))
        return 0
    named = points[0].settings.get("sweep", "null") != "null"
    with showing_progress() as observer:
        launcher = Launcher(observer, into=arguments.into)
        typed, points = points, expanded(points, observer)
        if arguments.multirun or named or len(points) > 1 or points != typed:
            sweep, runs = run_sweep(launcher, points, {"arguments": shlex.join(overrides)[:4000]})
        else:
            sweep, runs = None, [launcher.run(points[0])]
    if arguments.json:
        print_json(runs)
    elif sweep:
        print_sweep(sweep, runs)
    else:
        print_run(runs[0])
    return int(not all(each.passed for each in runs))


def _start_importing_torch() -> None:
    """It takes seconds, during which Hydra can be imported and compose."""
    from harness.model.observer import Observer
    from harness.model.request import Env
    from harness.pipeline.devices import environment_for

    environment_for(Env(), Observer())


def _require_no_command(overrides: list[str]) -> None:
    from harness.tasks.sources import catalogue_names

    for word in overrides[:1]:
        if word in COMMANDS:
            raise BadInput(f"the command comes first: harness {word} ...")
        if word.isalpha() and word not in catalogue_names():
            raise unknown("command", word, COMMANDS)
