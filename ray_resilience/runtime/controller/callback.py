"""Passes the controller's hooks on to the run."""

import asyncio
from typing import Any

from ray_resilience._compat import capabilities
from ray_resilience._compat.ray import train as ray_train
from ray_resilience.log import logger
from ray_resilience.runtime import driver
from ray_resilience.runtime.controller import run
from ray_resilience.runtime.controller.backend import ResilientBackend


class ResilienceControllerCallback(ray_train.ControllerCallback, ray_train.WorkerGroupCallback):
    """Built on the driver by every ``fit()`` that follows a resilient one. It does nothing in other configs' runs."""

    def __init__(self) -> None:
        self._launch = driver.take_launch()
        self._claim: run.Claim | None = None
        self._start_error: Exception | None = None
        self._last_state: Any = None
        self._run: run.Run | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Ray reads the run's list of checkpoints before it calls any hook, but after it has unpickled us.
        self.__dict__.update(state)
        if self._launch is not None:
            self._claim = run.Claim(self._launch.settings)

    def after_controller_start(self, train_run_context: Any) -> None:
        if self._launch is None or self._claim is None or not _has_our_backend(train_run_context.backend_config):
            return
        if summary := capabilities.summary():
            logger.warning(summary)
        try:
            self._run = run.active = run.Run(train_run_context, self._launch, self._claim)
        except Exception as error:
            # For the next hook, which comes before any worker starts. Here it would keep Ray's own callbacks from
            # starting, and their errors would bury it.
            self._start_error = error

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        if self._start_error is not None:
            error, self._start_error = self._start_error, None
            raise error
        if self._run and (ending := ray_train.ending_of(current_state)):
            self._run.ending, self._last_state = ending, current_state

    def after_worker_group_poll_status(self, worker_group_status: Any) -> None:
        if self._run:
            self._run.after_poll(worker_group_status)

    def before_worker_group_shutdown(self, worker_group: Any) -> None:
        if self._run:
            self._run.end_attempt()

    def after_worker_group_shutdown(self, worker_group_context: Any) -> None:
        if self._run:
            self._run.after_shutdown()

    def before_controller_abort(self) -> None:
        if self._run:
            self._run.abort()

    async def before_controller_shutdown(self) -> None:
        if not self._run:
            return
        state = self._last_state
        try:
            # Off the event loop, so that Ctrl-C still works while the store is slow.
            await asyncio.to_thread(self._run.close, state and ray_train.error_of(state))
        except Exception as error:
            if capabilities.CONTROLLER_HOOK_ERRORS or state is None:
                raise
            logger.exception("The run could not be closed.")
            ray_train.fail_shutdown(state, error)


def _has_our_backend(config: Any) -> bool:
    return isinstance(config.backend_cls, type) and issubclass(config.backend_cls, ResilientBackend)
