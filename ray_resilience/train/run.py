"""One run as the controller sees it: orders the calls into the guards, attempt by attempt."""

from collections.abc import Mapping
from typing import Any

from ray_resilience._compat import ray_actors, ray_train
from ray_resilience._compat.ray_registry import RayRegistry
from ray_resilience.channel import Switchboard
from ray_resilience.checkpoint.service import CheckpointService
from ray_resilience.errors import ResilienceError, WorkerLostError
from ray_resilience.log import warn_once
from ray_resilience.storage import Store
from ray_resilience.train import worker
from ray_resilience.train.gpus import GpuGuard

active: "Run | None" = None
"""The run of this controller process."""


class Run:
    """Lives in the controller from its start to its shutdown."""

    def __init__(self, run_context: Any, driver_environment: Mapping[str, str], driver_mask: str | None) -> None:
        self.ending: str | None = None
        self._config = run_context.backend_config
        self._settings = self._config.settings
        self._driver_environment = driver_environment
        filesystem, root = ray_train.storage_of(run_context)
        self._store = Store(filesystem, root, self._settings.storage_timeout_s, anchor=ray_train.STORAGE_MARKER)
        self._barrier_timeout = ray_train.default_barrier_timeout(self._settings.timeout_s)
        self._gpus = GpuGuard(run_context, driver_mask)
        self._attempts = 0
        self._switchboard: Switchboard | None = None
        self._checkpoints: CheckpointService | None = None

    def start_attempt(self, worker_group: Any) -> None:
        self.end_attempt()  # Ray calls no shutdown hook for a group that failed to start.
        self._attempts += 1
        handles = ray_actors.handles_of(worker_group)
        self._gpus.check(handles)
        self._switchboard = Switchboard(self._attempts, handles, self._settings.timeout_s)
        if self._checkpoints is None:
            self._checkpoints = CheckpointService(self._store, RayRegistry(worker_group), self._settings)
        self._checkpoints.start_attempt(self._switchboard)
        self._set_up_workers(handles)

    def after_poll(self, status: Any) -> None:
        if self._switchboard is not None:
            self._switchboard.expire()
        if not ray_train.is_draining(status):
            for rank, error in status.errors.items():
                if isinstance(error, ResilienceError):
                    ray_train.show_in_full(status, rank)

    def end_attempt(self) -> None:
        if self._switchboard is None or self._checkpoints is None:
            return
        try:
            self._checkpoints.end_attempt(succeeded=self.ending == "finished")
        finally:
            self._switchboard.close()
            self._switchboard = None

    def abort(self) -> None:
        self._gpus.cancel()

    def close(self) -> None:
        self.end_attempt()
        if self._checkpoints is not None:
            self._checkpoints.close(succeeded=self.ending == "finished")

    def _set_up_workers(self, handles: list[ray_actors.WorkerHandle]) -> None:
        plan = worker.Plan(
            settings=self._settings,
            attempt=self._attempts,
            world_size=len(handles),
            store=self._store,
            backend=str(self._config.backend),
            barrier_timeout=self._barrier_timeout,
            nccl_env=self._config.nccl_env or {},
            driver_environment=self._driver_environment,
        )
        answers = [handle.submit(worker.set_up, plan, handle.rank, handle.who) for handle in handles]
        for handle, answer in zip(handles, answers, strict=True):
            try:
                warnings = handle.result(answer)
            except WorkerLostError as error:
                # Ray starts the group again for its own actor error, and would end the run for ours.
                raise (error.__cause__ or error) from None
            for warning in warnings:
                warn_once(warning)
