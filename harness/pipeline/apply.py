"""Puts kernels into a ranked model's regions, as a package that can be imported, and times it."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass

from harness.analysis.regions import Choice, contests_in, graph_wins, predicted_us, winner
from harness.core.codec import decode
from harness.core.logged_sweeps import LoggedRanking
from harness.core.point import Point
from harness.core.regions import ModelTime
from harness.core.request import Incumbents, split_function
from harness.core.run import Run
from harness.core.spec import Sources, Spec
from harness.pipeline.copied_code import copied_code
from harness.pipeline.entries import encoded
from harness.pipeline.rank import MODEL, OBSTACLE, PROGRAM, disturbed, with_table
from harness.pipeline.run import Pipeline
from harness.report.templates import render_code
from harness.runner.models import applied_times
from harness.runner.pools import DEFAULT_POOL
from harness.system.errors import BadInput, Failure, unknown
from harness.tracking.records import KEPT, StoreError

ENTRY = "__init__.py"
_OWN = "own"  # a user's kernel, among the incumbents of its run


@dataclass(frozen=True)
class Applied:
    ranking: Run  # with the new figures, if there are any
    choices: list[Choice]
    package: Sources
    times: dict[str, ModelTime]  # none if the model cannot be built again


def apply(pipeline: Pipeline, ranking: Run, own: Mapping[str, str], trust: bool) -> Applied:
    """Chooses a kernel for each region of a ranking, and returns the package with its times.

    `own` has FILE or FILE:NAME for some regions. Raises Failure if an answer is wrong.
    """
    records, files = pipeline.records, pipeline.records.files(ranking)
    spec = _model_of(pipeline, ranking, files, trust)
    runs = {run.params["region"]: run for run in records.points(ranking)}
    for name in own.keys() - runs.keys():
        raise unknown("region", name, runs)
    texts = {k: v.decode() for k, v in files.items() if k == PROGRAM or k.startswith("regions/")}
    names = [name.removeprefix("regions/").removesuffix(".py") for name in texts if name != PROGRAM]
    dropped = _dropped(list(runs.values()), own)
    names = [name for name in names if name not in dropped]
    choices, random = [], []
    for name in sorted(names, key=lambda name: name not in own):  # these may be refused
        run = runs.get(name)
        stored = records.spec(run) if run else None
        if not (run and stored and stored.region):
            if name in own:
                raise BadInput(f"{name} has no run that a kernel could be checked against.")
            choices.append(Choice(name, 0, "eager"))
            continue
        choice = winner(
            name, stored.region.calls, records.measurement(run), not stored.region.is_random
        )
        if stored.region.is_random:
            random.append(name)
        if name in own:
            choice, sources = _with_own(pipeline, choice, stored, own[name], ranking)
            texts |= {f"kernels/{name}/{file}": text for file, text in sources.texts.items()}
        choices.append(choice)
    entry = functools.partial(
        render_code,
        "applied.py",
        about={"ranking": ranking.run_id, "name": ranking.name, "device": ranking.params["device"]},
        kernels={each.region: each.kernel for each in choices},
        random=random,
        code=copied_code("standalone.applied"),
        device="cpu" if any("cpu" in run.caveats for run in runs.values()) else "cuda",
    )
    package = Sources(ENTRY, texts | {ENTRY: entry(graph=False)})
    if not spec.sources.entry:
        return Applied(ranking, choices, package, {})
    times = applied_times(DEFAULT_POOL, spec, package, pipeline.observer)
    if times["applied"].reason:
        raise Failure(f"nothing was written, since {times['applied'].reason}")
    package = Sources(ENTRY, texts | {ENTRY: entry(graph=graph_wins(times))})
    return Applied(_logged(pipeline, ranking, choices, times, package), choices, package, times)


def _dropped(runs: list[Run], own: Mapping[str, str]) -> set[str]:
    """Returns the regions of each slower cut, or of the other if the user has a kernel for it."""
    dropped = set()
    for contest in contests_in(runs):
        kept, other = ({each.region for each in cut} for cut in (contest.kept, contest.other))
        if kept & own.keys() and other & own.keys():
            names = " and ".join(sorted((kept | other) & own.keys()))
            raise BadInput(f"{names} are two cuts of the same operators. Give a kernel for one.")
        dropped |= kept if other & own.keys() else other
    return dropped


def _model_of(pipeline: Pipeline, ranking: Run, files: dict[str, bytes], trust: bool) -> Spec:
    if not ranking.is_ranking:
        raise BadInput(f"run {ranking.run_id} is no ranking. Make one with `harness rank`.")
    if "regions_us" not in ranking.metrics:
        raise BadInput(f"ranking {ranking.run_id} has no times, so no kernel has won.")
    if why := ranking.tags.get(OBSTACLE):
        raise BadInput(f"kernels cannot be put into this model, since {why}.")
    if not {MODEL, PROGRAM} <= files.keys():
        raise BadInput(f"the artifacts of ranking {ranking.run_id} are gone. Rank the model again.")
    if not (trust or pipeline.records.journal.is_own(ranking.journal_id)):
        raise BadInput(
            f"this ranking is someone else's, and its code would run. Read {MODEL}, {PROGRAM} and "
            "regions/ among its artifacts, then add --trust."
        )
    spec = decode(Spec, json.loads(files[MODEL]))
    request, then = spec.request, ranking.params["device"]
    now = DEFAULT_POOL.platform_for(request.env, request.hardware, pipeline.observer).device.name
    if now != then:
        raise BadInput(f"its kernels won on {then}, and this is {now}. Rank the model again here.")
    return spec


def _with_own(
    pipeline: Pipeline, choice: Choice, stored: Spec, reference: str, ranking: Run
) -> tuple[Choice, Sources]:
    """Returns the choice of the user's kernel, with its sources.

    The kernel is checked and timed beside eager, in an ordinary run.
    """
    incumbents = Incumbents("eager", ("eager",), extra={_OWN: reference})
    request = dataclasses.replace(
        stored.request, incumbent=incumbents, experiment=ranking.experiment
    )
    run = pipeline.run(Point(request=request, stored=stored))
    spec = pipeline.records.spec(run)
    if not (spec and {"eager.time_us", f"{_OWN}.time_us"} <= run.metrics.keys()):
        why = run.tags.get(f"{_OWN}.reason") or run.tags.get("error")
        raise Failure(f"the kernel for {choice.region} has no time in run {run.run_id}: {why}")
    sources, function = spec.extra[_OWN], split_function(reference)[1]
    if sources.binary:
        raise BadInput(f"{sources.entry} is compiled. Give a Python file that loads it.")
    file = f"kernels/{choice.region}/{sources.entry}{f':{function}' if function else ''}"
    eager_us, own_us = run.metrics["eager.time_us"], run.metrics[f"{_OWN}.time_us"]
    return dataclasses.replace(choice, kernel=file, eager_us=eager_us, time_us=own_us), sources


def _logged(
    pipeline: Pipeline,
    ranking: Run,
    choices: list[Choice],
    times: dict[str, ModelTime],
    package: Sources,
) -> Run:
    eager, is_graph, records = times["eager"], graph_wins(times), pipeline.records
    applied = times["graphed" if is_graph else "applied"]
    # In a graph, the host's share of eager's time is gone.
    base_us = eager.busy_us if is_graph and eager.busy_us else eager.time_us
    assert base_us
    times_us = {
        "predicted_us": predicted_us(base_us, choices),
        "applied_us": applied.time_us,
        "applied_busy_us": applied.busy_us,
        "applied_eager_us": eager.time_us,
    }
    figures = {key: us for key, us in times_us.items() if us}
    tags = _new_warnings(ranking, applied.is_shared)
    if records.journal.has(ranking.journal_id):
        kept = records.journal.run(ranking.journal_id)
        # A later end is what makes the store take it again.
        kept = dataclasses.replace(
            kept,
            metrics=kept.metrics | figures,
            tags=kept.tags | tags,
            ended_ms=(kept.ended_ms or 0) + 1,
        )
        kept, page = with_table(kept, records.points(ranking))
        records.journal.update(kept, encoded({f"applied/{ENTRY}": package.texts[ENTRY]} | page))
        try:
            records.upload(kept)
        except StoreError as error:
            pipeline.observer.warn(f"{error}\n{KEPT}")
    else:
        pipeline.observer.warn("the ranking is not in this home, so these times are not logged.")
    return dataclasses.replace(ranking, metrics=ranking.metrics | figures, tags=ranking.tags | tags)


def _new_warnings(ranking: Run, is_shared: bool) -> dict[str, str]:
    """Returns the `warnings` tag if it must change.

    An earlier apply's warning goes with its figures.
    """
    warning, lines = disturbed("applied"), list(LoggedRanking.of(ranking).warnings)
    if is_shared == (warning in lines):
        return {}
    lines = [*lines, warning] if is_shared else [each for each in lines if each != warning]
    return {"warnings": "\n".join(lines)}
