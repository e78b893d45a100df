"""A judge that stays up. It measures a task's incumbents once, and then kernel after kernel."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.analysis.leaderboard import SCORES
from harness.config.composing import with_candidate
from harness.core.events import Described, KernelRead
from harness.core.jobs import ReadKernel
from harness.core.point import Point
from harness.core.request import Gate, Request
from harness.core.run import ROUND, Run
from harness.core.spec import Sources, Spec
from harness.pipeline.entries import now_ms
from harness.pipeline.expand import ask_worker, benchmarks_of
from harness.pipeline.rounds import Rounds
from harness.pipeline.run import Pipeline
from harness.report.candidate import complaint_of
from harness.runner.describe import describe, require_no_secret
from harness.runner.pools import DEFAULT_POOL
from harness.runner.standing import without_candidate
from harness.runner.workers import WorkerError
from harness.system.errors import BadInput
from harness.tracking.journal import Entry


@dataclass(frozen=True)
class Judgement:
    """One verdict on a kernel, over all of a judge's shapes."""

    passed: bool
    reason: str | None  # why it has not passed
    speedup: float | None  # over the best incumbents. None unless every shape has both times
    runs: list[Run]  # one for each shape, up to the first that failed


@dataclass(frozen=True)
class _Shape:
    point: Point
    described: Described


class Judge:
    def __init__(self, pipeline: Pipeline, points: Sequence[Point], has_shapes: bool) -> None:
        """Describes the task at each point, and times its incumbents.

        Each point has a candidate that only stands in for the kernels to come. Unless it
        `has_shapes` of the user's, a contest's problem is judged at each of its benchmarks.
        """
        self._pipeline, self._round, self._ranking_by = pipeline, 0, "geom"
        self._shapes = list(map(self._shape, points if has_shapes else self._as_listed(points)))
        self._open = contextlib.ExitStack()
        self._pool = self._open.enter_context(DEFAULT_POOL.standing_by())
        self._rounds: Rounds | None = Rounds(pipeline, self._shapes[-1].point)
        try:
            self.baselines = list(map(self._baseline, self._shapes))
        except BaseException:
            self.close()
            raise

    @property
    def specs(self) -> list[Spec]:
        return [each.described.spec for each in self._shapes]

    def judge(self, reference: str, timed: bool = True, **changes: Any) -> Judgement:
        """Judges the kernel at FILE[:NAME] or package.module:function.

        `changes` replace fields of the Request, for this round.
        """
        if self._rounds is None:
            raise BadInput("this judge is closed. Open another.")
        request = with_candidate(self._shapes[0].described.spec.request, reference)
        sources = self._sources_of(request)
        self._round += 1

        def entry(shape: _Shape, is_timed: bool) -> Entry:
            candidate = dataclasses.replace(request.candidate, timed=is_timed)
            opened = shape.described.spec.request
            gate = opened.gate if is_timed else Gate()
            own = changes if is_timed else changes | {"counters": False}
            asked = dataclasses.replace(opened, candidate=candidate, gate=gate, **own)
            return self._entry(shape, asked, sources)

        is_timed = timed and request.candidate.timed
        if not is_timed or len(self._shapes) > 1:
            checks = []
            for shape in self._shapes:
                checks.append(entry(shape, is_timed=False))
                if not checks[-1].run.passed:
                    break
            if not (is_timed and checks[-1].run.passed):
                return self._judgement(list(map(self._rounds.add, checks)))
        runs = []
        for shape in self._shapes:
            runs.append(self._rounds.add(entry(shape, is_timed=True)))
            if not runs[-1].passed:
                break
        return self._judgement(runs)

    def wait_for_uploads(self) -> None:
        if self._rounds:
            self._rounds.wait_for_uploads()

    def close(self) -> None:
        rounds, self._rounds = self._rounds, None
        self._open.close()
        if rounds:
            rounds.close()

    def _as_listed(self, points: Sequence[Point]) -> Sequence[Point]:
        """Returns a point for each benchmark of a contest's problem, unless a shape was chosen."""
        if len(points) > 1 or not (request := points[0].request):
            return points
        requests, ranking_by = benchmarks_of(request, self._pipeline.observer)
        self._ranking_by = ranking_by or self._ranking_by
        return [dataclasses.replace(points[0], request=each) for each in requests]

    def _shape(self, point: Point) -> _Shape:
        if point.request is None or point.refusal:
            raise BadInput(point.refusal)
        point = self._pipeline.situated(point)
        assert point.request
        try:
            described = describe(DEFAULT_POOL, point.request, self._pipeline.observer)
        except WorkerError as error:
            raise BadInput(str(error)) from error
        return _Shape(point, described)

    def _baseline(self, shape: _Shape) -> Run:
        assert self._rounds
        alone = without_candidate(shape.described.spec.request)
        return self._rounds.add(self._entry(shape, alone, None))

    def _entry(self, shape: _Shape, request: Request, sources: Sources | None) -> Entry:
        spec, started_ms = shape.described.spec, now_ms()
        spec = dataclasses.replace(spec, request=request, candidate=sources)
        require_no_secret(spec)
        tags = shape.point.tags | ({ROUND: str(self._round)} if sources else {})
        point = dataclasses.replace(shape.point, request=request, tags=tags)
        platform = DEFAULT_POOL.platform_for(request.env, request.hardware, self._pipeline.observer)
        if platform.device.kind == "cpu":
            self.wait_for_uploads()  # they would compete with the timing
        described = dataclasses.replace(shape.described, spec=spec)
        return self._pipeline.measure_described(
            point, described, started_ms, self._pool, keeps=True
        )

    def _sources_of(self, request: Request) -> Sources:
        report = ask_worker(ReadKernel(request), request, self._pipeline.observer)
        return report.one(KernelRead).sources

    def _judgement(self, runs: list[Run]) -> Judgement:
        if not runs[-1].passed:
            return Judgement(False, complaint_of(runs[-1]), None, runs)
        pairs = [(run.time_us, run.metrics.get("candidate.time_us")) for run in runs]
        if not all(best and own for best, own in pairs):
            return Judgement(True, None, None, runs)
        score = SCORES[self._ranking_by]
        best_us, own_us = (score([us or 0 for us in each]) for each in zip(*pairs, strict=True))
        return Judgement(True, None, best_us / own_us, runs)
