"""The Hydra launcher through which a sweeper's jobs reach the harness's workers, devices or Slurm.

Every Hydra application beside the harness imports this, so it imports only Hydra.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher


class HarnessLauncher(Launcher):
    """Its task function takes a whole batch, and gives each job's objective or None."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self._measure = task_function

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        returns = []
        for overrides, value in zip(job_overrides, self._measure(job_overrides), strict=True):
            returns.append(returned := JobReturn(overrides=overrides, status=JobStatus.COMPLETED))
            returned.return_value = value
        return returns
