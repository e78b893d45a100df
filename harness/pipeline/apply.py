"""Puts kernels into a ranked model's regions, as a package that can be imported, and times it."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.analysis.regions import Choice, contests_in, winner
from harness.analysis.shipping import predicted_us, shipped
from harness.analysis.summary import partial_of
from harness.core.codec import decode
from harness.core.logged_sweeps import LoggedRanking
from harness.core.point import Point
from harness.core.regions import (
    BACKWARD,
    COMPILED,
    COMPILED_GRAPH,
    EAGER,
    FORMS,
    KERNELS,
    LEFT_TO_INDUCTOR,
    OWN_FILES,
    Form,
    ModelTime,
    is_named,
)
from harness.core.request import Incumbents, split_function
from harness.core.run import Run
from harness.core.spec import Sources, Spec
from harness.pipeline.entries import encoded
from harness.pipeline.packages import ENTRY, require_free, write_package
from harness.pipeline.rank import MODEL, OBSTACLE, disturbed, with_table
from harness.pipeline.run import Pipeline
from harness.report.templates import render_code
from harness.runner.models import applied_times
from harness.runner.pools import DEFAULT_POOL
from harness.system.errors import BadInput, Failure, unknown
from harness.system.files import read_text
from harness.system.observer import Observer
from harness.tracking.finding import find_run
from harness.tracking.records import KEPT, StoreError

_OWN = "own"  # a user's kernel, among the incumbents of its run
_RANKING_ID = re.compile(r"^ABOUT = .*?ranking\W+(\w+)", re.MULTILINE | re.DOTALL)

# It checks and times a package with these kernels, and returns the times by form.
Trial = Callable[[Spec, Sources, dict[str, str]], dict[str, ModelTime]]


@dataclass(frozen=True)
class Applied:
    ranking: Run  # with the new figures, if there are any
    choices: list[Choice]
    times: dict[str, ModelTime]  # none if the model cannot be built again
    form: Form  # that is shipped


def apply(
    pipeline: Pipeline,
    ranking: Run,
    own: Mapping[str, str | None],
    trust: bool,
    out: Path | None,
    trial: Trial | None = None,
) -> Applied:
    """Chooses a kernel for each region of a ranking, times the model, and writes the package.

    `own` has FILE or FILE:NAME for some regions, or None for a function that only `trial` knows.
    Without a trial, a worker builds the model from its task. Raises Failure if a named kernel is
    wrong.
    """
    files = pipeline.records.files(ranking)
    spec = _model_of(pipeline, ranking, files, trust)
    runs = {run.params["region"]: run for run in pipeline.records.points(ranking)}
    for name in own.keys() - runs.keys():
        raise unknown("region", name, runs)
    if lack := partial_of(ranking, len(runs)):
        pipeline.observer.warn(f"a region of this ranking that has no run gets no kernel. {lack}")
    dropped = _dropped(list(runs.values()), own)
    names = [Path(file).stem for file in files if file.startswith("regions/")]
    names = [name for name in names if name not in dropped]
    texts = {file: files[file].decode() for file in (MODEL, *(f"regions/{e}.py" for e in names))}
    earlier = _earlier_files(pipeline, out) if out else {}
    if out:
        require_free(out, texts | {ENTRY: ""}, earlier)
    choices, random, own_texts = _chosen(pipeline, ranking, {e: runs.get(e) for e in names}, own)
    texts, kernels = texts | own_texts, {each.region: each.kernel for each in choices}

    def entry(form: Form) -> str:
        left = {name: "compile" for name, each in kernels.items() if each not in LEFT_TO_INDUCTOR}
        return render_code(
            "applied.py",
            about={
                "ranking": ranking.run_id,
                "name": ranking.name,
                "device": ranking.params["device"],
            },
            kernels=kernels if form.has_kernels else kernels | left,
            random=random,
            graph=form.is_graph,
            compiled=form is not EAGER,
            device="cpu" if any("cpu" in run.caveats for run in runs.values()) else "cuda",
        )

    form, times = KERNELS, {}
    if trial is None and spec.sources.entry:
        trial = functools.partial(applied_times, DEFAULT_POOL, observer=pipeline.observer)
    if trial:
        times = trial(spec, Sources(ENTRY, texts | {ENTRY: entry(form)}), kernels)
        form = _shipped(times, kernels, pipeline.observer)
        ranking = _logged(pipeline, ranking, choices, times, form, entry(form))
    if out:
        write_package(out, texts | {ENTRY: entry(form)}, earlier)
    return Applied(ranking, choices, times, form)


def _chosen(
    pipeline: Pipeline, ranking: Run, runs: dict[str, Run | None], own: Mapping[str, str | None]
) -> tuple[list[Choice], list[str], dict[str, str]]:
    """Returns each region's choice, the regions that are random, and the user's files."""
    choices, random, texts = [], [], dict[str, str]()
    trains = any(BACKWARD in run.tags.get("modules", "") for run in runs.values() if run)
    for name in sorted(runs, key=lambda name: name not in own):  # these may be refused
        run = runs[name]
        stored = pipeline.records.spec(run) if run else None
        if not (run and stored and stored.region):
            if name in own:
                raise BadInput(f"{name} has no run that a kernel could be checked against.")
            choices.append(Choice(name, 0, "eager"))
            continue
        region = stored.region
        measured = pipeline.records.measurement(run)
        choice = winner(name, region.calls, measured, not region.is_random, trains)
        if region.is_random:
            if name in own:
                raise BadInput(f"{name} draws random numbers, so no kernel can be checked in it.")
            random.append(name)
        if reference := own.get(name):
            choice, sources = _with_own(pipeline, choice, stored, reference, ranking)
            texts |= {f"{OWN_FILES}{name}/{file}": text for file, text in sources.texts.items()}
        elif name in own:
            choice = dataclasses.replace(choice, kernel=f"{OWN_FILES}{name}", time_us=0)
        choices.append(choice)
    return choices, random, texts


def _shipped(times: dict[str, ModelTime], kernels: dict[str, str], observer: Observer) -> Form:
    """Returns the form to ship. Raises Failure if it has no time, or a named kernel gave way."""
    form = shipped(times, kernels)
    if form.name not in times or not times[form.name].time_us:
        reasons = (times[e.name].reason for e in (form, *FORMS) if e.name in times)
        raise Failure(f"nothing was applied, since {next(filter(None, reasons))}")
    for use in (each for each in times[form.name].uses if is_named(kernels[each.region])):
        if use.faults:
            raise Failure(
                f"nothing was applied, since the kernel for {use.region} gave way {use.faults[0]}."
            )
        if not use.calls:
            observer.warn(f"the kernel for {use.region} is not used: {use.left_alone[0]}.")
    return form


def _earlier_files(pipeline: Pipeline, out: Path) -> dict[str, bytes]:
    """Returns the files of a package that kept no record of them, from its ranking's artifacts."""
    found = (out / ENTRY).is_file() and _RANKING_ID.search(read_text(out / ENTRY))
    if not found:
        return {}
    try:
        records, ranking = find_run(found[1], pipeline.observer.warn)
    except BadInput:
        return {}
    return {name.removeprefix("applied/"): data for name, data in records.files(ranking).items()}


def _dropped(runs: list[Run], own: Mapping[str, object]) -> set[str]:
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
    if LoggedRanking.of(ranking).trace_device:
        raise BadInput("a trace holds no model to put kernels into. Rank the model itself.")
    if "regions_us" not in ranking.metrics:
        raise BadInput(f"ranking {ranking.run_id} has no times, so no kernel has won.")
    if (why := ranking.tags.get(OBSTACLE)) and "model_us" not in ranking.metrics:
        raise BadInput(f"kernels cannot be put into this model, since {why}.")
    if MODEL not in files:
        raise BadInput(f"the artifacts of ranking {ranking.run_id} are gone. Rank the model again.")
    if not (trust or pipeline.records.journal.is_own(ranking.journal_id)):
        raise BadInput(
            f"this ranking is someone else's, and its code would run. Read {MODEL} and "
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
    file = f"{OWN_FILES}{choice.region}/{sources.entry}{f':{function}' if function else ''}"
    eager_us, own_us = run.metrics["eager.time_us"], run.metrics[f"{_OWN}.time_us"]
    return dataclasses.replace(choice, kernel=file, eager_us=eager_us, time_us=own_us), sources


def _logged(
    pipeline: Pipeline,
    ranking: Run,
    choices: list[Choice],
    times: dict[str, ModelTime],
    form: Form,
    entry: str,
) -> Run:
    eager, applied, records = times[EAGER.name], times[form.name], pipeline.records
    rivals = (times.get(each.name) for each in (COMPILED, COMPILED_GRAPH))
    times_us = {
        "predicted_us": predicted_us(times, form, choices),
        "applied_compiled_us": min((e.time_us for e in rivals if e and e.time_us), default=None),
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
        records.journal.update(kept, encoded({f"applied/{ENTRY}": entry} | page))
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
