"""The main job: one run, or a sweep."""

import dataclasses
from argparse import Namespace

from harness.cli._inspection import add_inspection_arguments, inspect, inspects
from harness.cli.arguments import BY_JOB, COMMANDS, Parser
from harness.config.placement import Placement, split_placement
from harness.core.run import Run
from harness.system.errors import BadInput, unknown

_EXAMPLES = """\
examples:
  harness task=gemm task.shape.m=4096 task.dtype=fp16 'incumbent=[eager,library]'
  harness -m task=rmsnorm task.shape.rows=1024,4096 hardware=h100_sxm,b200
  harness -m task=softmax env.torch=2.12,2.13
  harness sweep=llama3_8b_decode devices=all
  harness -m hydra/sweeper=optuna task=softmax 'task.shape.cols=range(1024,65536,1024)'
  harness resume=SWEEP_ID
  harness task=file task.path=my_task.py
  harness task=softmax candidate.path=kernel.py:run gate.reference_us=400

groups: task, hardware, incumbent, candidate, gate, timer, env, preset, sweep.
--cfg job prints every key.

commands:"""


def add_arguments(parser: Parser) -> None:
    parser.description = "Measure how much speed is left in a task after the best standard tools."
    parser.epilog = _EXAMPLES
    for job, commands in BY_JOB.items():
        parser.epilog += f"\n for {job}\n"
        parser.epilog += "".join(f"  {name:<11} {text}\n" for name, text in commands.items())
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over a,b,c values")
    add_inspection_arguments(parser)
    parser.add_argument("--trust", action="store_true", help="resume someone else's sweep")
    parser.add_config_dir()
    parser.add_json()


def run(arguments: Namespace) -> int:
    if inspects(arguments):
        return inspect(arguments)
    placement, overrides = split_placement(_with_experiment(arguments), searches=True)
    _require_no_command(overrides)
    if not (placement.words or any(word.lstrip("+").startswith("env") for word in overrides)):
        _start_importing_torch()
    # Imported here, so that --help needs none of them.
    from harness.tracking.journal import Unsaved

    try:
        sweep, runs, best_kernel = _measure(placement, overrides, arguments)
    except Unsaved as error:
        if error.run.floor_us:  # the figures were paid for
            _print(None, [dataclasses.replace(error.run, run_id="")], arguments)
        raise
    if sweep and "leaderboard" in sweep.tags:
        from harness.cli.leaderboard import publish

        return publish(sweep, arguments.json)
    _print(sweep, runs, arguments, best_kernel)
    return int(not all(each.passed for each in runs))


def _measure(
    placement: Placement, overrides: list[str], arguments: Namespace
) -> tuple[Run | None, list[Run], str | None]:
    """Returns a sweep's parent, the runs, and for a single run the store's best kernel."""
    from harness.config.points import points_of

    if placement.sweeper:
        return *_search(placement, overrides, arguments), None
    typed = (
        []
        if placement.resume is not None
        else points_of(overrides, arguments.multirun, arguments.config_dir)
    )

    from harness.pipeline.best_kernels import best_kernel_fact
    from harness.pipeline.dispatch import as_logged, run_many, run_one
    from harness.pipeline.expand import expanded, renewed
    from harness.pipeline.run import Pipeline
    from harness.report.progress import showing_progress

    with showing_progress() as observer:
        if not typed:
            from harness.pipeline.resume import resume

            return *resume(placement, overrides, arguments.trust, observer), None
        typed = renewed(typed, observer)
        pipeline, points = Pipeline(observer, into=arguments.into), expanded(typed, observer)
        named = typed[0].settings.get("sweep", "null") != "null"
        if arguments.multirun or named or len(points) > 1 or points != typed:
            tags = {"arguments": as_logged(overrides)}
            return *run_many(pipeline, placement, points, tags), None
        made = run_one(pipeline, placement, points[0])
        return None, [made], None if arguments.json else best_kernel_fact(pipeline.records, made)


def _print(
    sweep: Run | None, runs: list[Run], arguments: Namespace, best_kernel: str | None = None
) -> None:
    from harness.report.console import print_json
    from harness.report.listing import print_sweep
    from harness.report.verdict import print_run

    if sweep and sweep.is_ranking:
        from harness.cli._ranking import publish

        publish(sweep, runs, arguments.json)
    elif arguments.json:
        print_json(runs)
    elif sweep:
        print_sweep(sweep, runs)
    else:
        print_run(runs[0], best_kernel)


def _with_experiment(arguments: Namespace) -> list[str]:
    if not any(word.startswith("+experiment") for word in arguments.overrides):
        return list(arguments.overrides)
    from harness.config.experiments import with_experiment
    from harness.report.progress import warn

    words, sweeps, warning = with_experiment(arguments.overrides, arguments.config_dir)
    arguments.multirun |= sweeps
    if warning:
        warn(warning)
    return words


def _search(
    placement: Placement, overrides: list[str], arguments: Namespace
) -> tuple[Run, list[Run]]:
    from harness.pipeline.run import Pipeline
    from harness.pipeline.search import run_search
    from harness.report.progress import showing_progress

    if placement.resume is not None:
        raise BadInput("choose one of resume= and hydra/sweeper.")
    with showing_progress() as observer:
        pipeline = Pipeline(observer, into=arguments.into)
        return run_search(pipeline, placement, overrides, arguments.config_dir)


def _start_importing_torch() -> None:
    """Starts the warm parent, which imports torch.

    It takes seconds, during which Hydra can be imported and compose.
    """
    from harness.core.request import Env
    from harness.runner.pools import DEFAULT_POOL
    from harness.system.observer import Observer

    DEFAULT_POOL.environment_for(Env(), Observer())


def _require_no_command(overrides: list[str]) -> None:
    from harness.engine.tasks.catalogue import catalogue_names

    for word in overrides[:1]:
        if word in COMMANDS:
            raise BadInput(f"the command comes first: harness {word} ...")
        if word.isalpha() and word not in catalogue_names():
            raise unknown("command", word, COMMANDS)
