"""From a Spec to its Measurement: the ceilings, and then each trial, under the device's lock."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping

from harness.core.ceilings import Ceilings, from_datasheet
from harness.core.device import Platform
from harness.core.measurement import Measurement, Trial
from harness.core.results import CANDIDATE
from harness.core.spec import Sources, Spec
from harness.runner.counters import Counting
from harness.runner.damaged_caches import despite_damage
from harness.runner.device_lock import holding_device
from harness.runner.environments import Environment
from harness.runner.helping import helped_trial
from harness.runner.pools import DevicePool, device_kind, is_projected
from harness.runner.sharing import Seat
from harness.runner.standing import Baseline, Standing
from harness.runner.supervision import kernel_caches, kernel_trial
from harness.system.observer import Observer
from harness.system.secrets import without_secrets

_Attempt = Callable[..., tuple[Trial, dict[str, str]]]


def measure(
    pool: DevicePool, spec: Spec, observer: Observer, standing: Standing | None = None
) -> tuple[Measurement, Mapping[str, str | bytes]]:
    """Measures a Spec. Incumbents that `standing` has timed lately are not timed again.

    Returns the Measurement, and by file name what the workers printed and compiled.
    """
    request, hardware = spec.request, spec.request.hardware
    environment = pool.environment_for(request.env, observer)
    platform = environment.platform(device_kind(hardware), observer)
    variables = environment.compiler_variables
    if is_projected(hardware, platform):
        return Measurement(platform, from_datasheet(hardware), (), variables), {}
    ceilings = _ceilings_for(pool, spec, observer)
    if spec.spans_devices:
        return Measurement(platform, ceilings), {}
    if not request.incumbent.until_t4 and set(request.incumbent.names) - {"eager", "library"}:
        environment.expect_compiles()
    if beside := _beside_others(pool, spec, platform, ceilings, observer):
        measurement = Measurement(platform, ceilings, tuple(beside.trials), variables)
        return measurement, {name: without_secrets(text) for name, text in beside.files.items()}
    baseline = standing.baseline_of(spec, platform, ceilings) if standing else Baseline()
    holding = pool.standby.holding if pool.standby else holding_device
    with holding(platform.device, observer) as used, contextlib.ExitStack() as stack:
        used.append(environment)
        if counting := request.counters and Counting(
            environment, spec, platform.device.architecture
        ):
            stack.callback(counting.close)
        trials = _Trials(pool, spec, platform, used, observer)
        if not (is_reused := baseline.is_usable):
            trials.time_incumbents(baseline, ceilings)
        judged, files = trials.judge(baseline)
        if is_reused and baseline.has_drifted_from(judged):
            is_reused = False
            trials.time_incumbents(baseline, ceilings)
        every, age_s = (*baseline.trials, *judged), baseline.age_s if is_reused else None
        measurement = Measurement(platform, ceilings, every, variables, incumbent_age_s=age_s)
        reports: Mapping[str, str | bytes] = {}
        if counting:
            trials.clear_the_device()
            measurement, reports = counting.added_to(measurement, observer)
        trials.prepare_the_next()
    texts = {name: without_secrets(text) for name, text in (files | baseline.files).items()}
    return measurement, {**texts, **reports}


def _beside_others(
    pool: DevicePool, spec: Spec, platform: Platform, ceilings: Ceilings, observer: Observer
) -> Baseline | None:
    """Times the incumbents on a shared device. Returns None if they must be timed alone."""
    if pool.shared is None:
        return None
    baseline, used = Baseline(), [pool.environment_for(spec.request.env, observer)]
    with pool.shared.seat(platform.device, spec.tensor_bytes, observer) as seat:
        _Trials(pool, spec, platform, used, observer, seat).time_incumbents(baseline, ceilings)
    if not seat.may_have_suffered(baseline.trials):
        return baseline
    observer.step("waiting to measure a point again, alone")
    pool.shared.wait_until_empty()
    return None


def _ceilings_for(pool: DevicePool, spec: Spec, observer: Observer) -> Ceilings:
    request, precisions = spec.request, spec.work.precisions
    if request.hardware.is_datasheet:
        return from_datasheet(request.hardware)
    # A sure loser is known by the floor of its fp32 products.
    if request.incumbent.until_t4 and spec.reference_work.matrix_flops:
        precisions = (*precisions, *spec.reference_work.precisions, "fp32")
    return pool.ceilings_for(request.env, request.hardware, observer, precisions)


class _Trials:
    """Runs one Spec's trials. `used` gets the environments of its kernels."""

    def __init__(
        self,
        pool: DevicePool,
        spec: Spec,
        platform: Platform,
        used: list[Environment],
        observer: Observer,
        seat: Seat | None = None,
    ) -> None:
        self._pool, self._spec, self._platform, self._seat = pool, spec, platform, seat
        self._environment = pool.environment_for(spec.request.env, observer)
        self._used, self._observer = used, observer

    def clear_the_device(self) -> None:
        """Waits until none of this process's workers is on the device."""
        if self._pool.standby:
            self._pool.standby.dismiss()
        for each in self._used:
            each.settle()

    def prepare_the_next(self) -> None:
        spec, device = self._spec, self._platform.device
        if standby := self._pool.standby:
            given = spec.request.env, spec.candidate, device, self._observer
            self._used.append(own := self._pool.kernel_environment(*given))
            standby.prepare(own, spec, device.kind)

    def time_incumbents(self, baseline: Baseline, ceilings: Ceilings) -> None:
        spec, trials, files = self._spec, list[Trial](), dict[str, str]()
        kernels = {name: spec.extra.get(name) for name in spec.request.incumbent.extra}
        if self._pool.standby and (kernels or spec.request.incumbent.names):
            self.clear_the_device()
        if spec.request.incumbent.names:
            given = self._environment, spec, self._platform.device, ceilings
            attempt = functools.partial(helped_trial, *given, seat=self._seat)
            trials, files = self._repeated(attempt, is_own=False)
            kernels = dict.fromkeys(trials[0].libraries.installed) | kernels
        # Others' kernels come last, each in its own process, so that they can reach nothing else.
        for name, sources in kernels.items():
            own, made = self._of_kernel(name, sources)
            trials, files = trials + own, made | files
        baseline.trials, baseline.files, baseline.measured_at = trials, files, time.time()

    def judge(self, baseline: Baseline) -> tuple[list[Trial], dict[str, str]]:
        if not self._spec.candidate:
            return [], {}
        trials, files = self._of_kernel(CANDIDATE, self._spec.candidate, baseline.flaws)
        baseline.flaws = baseline.flaws if trials[0].flaws is None else trials[0].flaws
        return trials, files

    def _of_kernel(
        self, name: str, sources: Sources | None, flaws: dict[str, str] | None = None
    ) -> tuple[list[Trial], dict[str, str]]:
        spec, device = self._spec, self._platform.device
        # This may start importing torch.
        own = self._pool.kernel_environment(spec.request.env, sources, device, self._observer)
        self._used.append(own)
        standby = self._pool.standby if name == CANDIDATE else None
        given = own, spec, name, device.kind
        attempt = functools.partial(
            kernel_trial, *given, flaws=flaws, seat=self._seat, standby=standby
        )
        return self._repeated(attempt, is_own=True)

    def _repeated(self, attempt: _Attempt, is_own: bool) -> tuple[list[Trial], dict[str, str]]:
        request, trials, files = self._spec.request, [], dict[str, str]()
        for _ in range(request.repeats):
            with self._environment.compile_caches(request, self._platform) as caches:
                for each in self._used if self._seat is None else ():
                    each.settle()
                folders = kernel_caches(caches) if is_own else caches
                trial, made = despite_damage(attempt, folders, self._observer)
            trials.append(trial)
            files = made | files
            if not any(outcome.timing for outcome in trial.outcomes):
                break
        return trials, files
