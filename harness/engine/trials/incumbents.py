"""One trial: builds and checks every incumbent, then times those that are right."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

from harness.core.ceilings import Ceilings
from harness.core.events import Sink
from harness.core.measurement import Timing, Trial
from harness.core.request import EVERY_LIBRARY
from harness.core.results import GRAPHED
from harness.core.roofline import floor_of
from harness.core.spec import Spec
from harness.core.verdict import LAUNCH_US
from harness.engine.graph.listing import listing_of
from harness.engine.graph.patterns import kinds_of
from harness.engine.internals import keeping_saved_tensors
from harness.engine.kernels.compiling import compiled, if_present
from harness.engine.kernels.cuda_graphs import graphed
from harness.engine.kernels.extra import extra_implementation
from harness.engine.kernels.incumbents import incumbent_names
from harness.engine.tasks.footprint import Footprint
from harness.engine.tasks.task import Task
from harness.engine.timing.devices import Device
from harness.engine.trials.bench import Bench
from harness.engine.trials.claims import Claims
from harness.engine.trials.doubts import floor_waste, report_patterns, report_waste
from harness.engine.trials.libraries import libraries_among, report_libraries, time_library
from harness.engine.trials.log import TrialLog
from harness.engine.trials.settings import applied
from harness.engine.trials.shortcuts import Shortcuts, may_be_sure_to_lose
from harness.engine.trials.versions import report_version

# A CUDA graph is tried where kernels alone would take less than this share of the best time.
_WORTH_A_GRAPH = 0.9


def time_incumbents(
    task: Task,
    spec: Spec,
    device: Device,
    ceilings: Ceilings,
    send: Sink,
    settled: Collection[str] = (),
    claims: str | None = None,
) -> Trial:
    """Runs the trial. `settled` names what an earlier trial already found bad, or died of.

    Through the folder `claims`, helpers take compiles off it.
    """
    log, asked = TrialLog(send), spec.request.incumbent
    with _bench(log, task, spec, device) as bench:
        bench.claims = Claims(claims) if claims else None
        floor_us = floor_of(spec.work, ceilings).us
        shortcuts = None
        if asked.until_t4:
            is_in_doubt = not spec.is_built_in and bool(floor_waste(bench, spec))
            shortcuts = Shortcuts(bench, floor_us, ceilings, stops_at_t4=not is_in_doubt)
        rewrites = "rewritten" in asked.names
        libraries = libraries_among(asked.names, list(asked.extra))
        for incumbent in asked.names:
            if incumbent in (*settled, *libraries, EVERY_LIBRARY):
                continue
            if shortcuts and shortcuts.is_t4:
                bench.skip(incumbent, "the tier was T4 already")
                rewrites &= incumbent != "rewritten"
            else:
                _check_each(bench, incumbent, settled, shortcuts)
        if claims:
            device.turns.dismiss_helpers()
        timings = bench.time(list(bench.correct))
        can_capture = device.torch_device.type == "cuda" and not task.backward
        if rewrites and can_capture and GRAPHED not in settled:
            timings |= _time_as_a_graph(bench, task, timings, floor_us)
        if spec.patterns is None:
            log.step("recording the reference")
            graph, patterns = bench.recorded.graph, bench.recorded.patterns
            log.graph(listing_of(graph, patterns, bench.recorded.costs), kinds_of(patterns))
        if timings and (rewrites or spec.reference_work.matrix_flops):
            report_patterns(bench, log, rewrites, floor_us, timings)
        if timings and not spec.is_built_in:
            report_waste(bench, log, spec, floor_us, timings)
        if libraries and not (shortcuts and shortcuts.is_t4):
            unsettled = [name for name in libraries if name not in settled]
            report_libraries(bench, log, unsettled, asked.names, bool(task.backward))
        bench.inspect(timings)
    return log.trial


def compile_ahead(task: Task, spec: Spec, device: Device, claims: str, send: Sink) -> None:
    """Compiles each incumbent that no other worker has claimed, and takes the rest to be right."""
    asked, shared_out = spec.request.incumbent, Claims(claims)
    with _bench(TrialLog(send), task, spec, device) as bench:
        for incumbent in (each for each in asked.names if each in incumbent_names()):
            for each in bench.implementations(incumbent):
                bench.correct[each.name] = each
                is_in_vain = asked.until_t4 and may_be_sure_to_lose(each, bench)
                if not each.compiled or each.searches or is_in_vain:
                    continue
                with shared_out.helping_with(each.name) as is_ours:
                    if is_ours:
                        del bench.correct[each.name]
                        bench.check(each)


def time_extra(
    task: Task, spec: Spec, name: str, device: Device, cache: Path, send: Sink, footprint: Footprint
) -> Trial:
    """Times a library, or a user's incumbent. `footprint` is from before the task was loaded."""
    log = TrialLog(send)
    with _bench(log, task, spec, device) as bench:
        footprint.erase()  # the task and the kernel may each have their own `helpers`
        if name in spec.request.incumbent.extra:
            _time_own(bench, log, spec, name, cache)
        else:
            time_library(bench, log, name, bool(task.backward))
        bench.inspect({each.name: each.timing for each in log.trial.outcomes if each.timing})
    return log.trial


def _time_own(bench: Bench, log: TrialLog, spec: Spec, name: str, cache: Path) -> None:
    if name not in spec.extra:
        report_version(log, name, spec.request.incumbent.extra[name])
    implementation = None
    with bench.isolated("loading", name):
        implementation = extra_implementation(name, spec, bench.problem(), cache)
    if implementation:
        bench.check(implementation)
    bench.time([name])


@contextlib.contextmanager
def _bench(log: TrialLog, task: Task, spec: Spec, device: Device) -> Iterator[Bench]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(applied(spec.request, device.torch_device))
        stack.enter_context(device.turns.following_compilers())
        if task.backward:
            loss = "a compiled gradient may fail on its second call"
            stack.enter_context(if_present(keeping_saved_tensors, loss, log.warn))
        yield Bench(log, task, spec, device)


def _check_each(
    bench: Bench, incumbent: str, settled: Collection[str], shortcuts: Shortcuts | None
) -> None:
    for implementation in bench.implementations(incumbent):
        if implementation.name in settled:
            continue
        if shortcuts and (why := shortcuts.why_not(implementation)):
            bench.skip(implementation.name, why)
            continue
        bench.check(implementation)
        if shortcuts:
            shortcuts.look_at(implementation.name)


def _time_as_a_graph(
    bench: Bench, task: Task, timings: dict[str, Timing], floor_us: float
) -> dict[str, Timing]:
    """Times the incumbent whose kernels take least as a CUDA graph, if launches matter."""
    busy_us = {name: min(each.busy_us, default=each.time_us) for name, each in timings.items()}
    best_us = min((each.time_us for each in timings.values()), default=0)
    if floor_us >= LAUNCH_US and all(us >= _WORTH_A_GRAPH * best_us for us in busy_us.values()):
        return {}
    implementation = None
    with bench.isolated("preparing", GRAPHED, is_attempt=True):
        names = sorted(busy_us, key=busy_us.__getitem__)
        plain = bench.correct[names[0]] if names else compiled("graph", task.reference)
        implementation = graphed(plain, bench.forward_inputs())
    if implementation:
        bench.check(implementation)
    return bench.time([GRAPHED])
