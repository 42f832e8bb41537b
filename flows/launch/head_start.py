"""A `HeadStart` begins a run's slow parts while `resolve` still checks it: Ray, the downloads, the workers' imports.

Nothing here uses a GPU or writes to the run directory, and all of it ends with a refusal. A cluster that others share
is left alone until the run is accepted.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from conf.schema import Config
from flows.cluster.connect import starting_cluster
from flows.plan.estimates.nodes import cpus_needed
from flows.plan.types import Plan
from stages.model_files.prefetch import prefetching

if TYPE_CHECKING:
    from flows.cluster.worker_groups import RayWorkerGroups


class HeadStart:
    def __init__(self) -> None:
        self._stack = ExitStack()
        self._size: tuple[int, int] | None = None  # the embedded cluster's CPUs and GPUs
        self._join_ray: Callable[[], None] = lambda: None
        self._workers: RayWorkerGroups | None = None
        self._await_downloads: Callable[[], None] = lambda: None

    def before_the_data(self, config: Config, plan: Plan) -> None:
        """Start Ray and the downloads, without waiting for either."""
        self.close()  # a run is resolved again if another launch has worked on it meanwhile
        if not config.cluster.address:
            self._start_ray(config, plan)
            models = [placed.spec.settings for placed in plan.models.values() if placed.slots]
            self._await_downloads = self._stack.enter_context(prefetching(models))

    def before_the_weights(self, config: Config, plan: Plan) -> None:
        """Have the workers of the final plan import their libraries, and wait for the downloads."""
        if not (config.cluster.address or config.doctor.before_run):  # the doctor wants the slots to itself
            self.workers(config, plan).launch()
        self._await_downloads()

    def workers(self, config: Config, plan: Plan) -> "RayWorkerGroups":
        """Return the plan's workers with their slots reserved, after starting whatever has not been started."""
        if self._workers:
            return self._workers
        if not config.cluster.address:
            self._start_ray(config, plan)
            self._join_ray()
        from flows.cluster.worker_groups import RayWorkerGroups  # Ray reads its variables as it is imported

        self._workers = RayWorkerGroups(plan, config)
        self._stack.callback(self._workers.close)
        return self._workers

    def close(self) -> None:
        """End all that was started. The next run, such as a fork after its parent's replay, starts anew."""
        self._size, self._workers, self._await_downloads = None, None, lambda: None
        self._stack.close()

    def _start_ray(self, config: Config, plan: Plan) -> None:
        size = cpus_needed(plan), sum(plan.hardware.nodes or ()) if plan.hardware.device == "cuda" else 0
        if size != self._size:
            self._size = size
            self._join_ray = self._stack.enter_context(starting_cluster(*size, config.cluster.answer_timeout_s))
