"""Ray Train's callback hooks, backend, storage and worker statuses."""

import os
from typing import Any

from ray.train.torch.config import _TorchBackend as TorchBackend
from ray.train.v2._internal import constants
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.context import get_train_context

__all__ = ["ControllerCallback", "TorchBackend", "WorkerGroupCallback"]

CALLBACKS_VARIABLE: str = constants.RAY_TRAIN_CALLBACKS_ENV_VAR
V2_VARIABLE: str = constants.V2_ENABLED_ENV_VAR
STORAGE_MARKER: str = constants.VALIDATE_STORAGE_MARKER_FILENAME


def is_v2_enabled() -> bool:
    return bool(constants.is_v2_enabled())


def register_callback(class_path: str) -> None:
    """Have every later ``fit()`` of this process build a callback, beside those that the user named."""
    entries = [entry.strip() for entry in os.environ.get(CALLBACKS_VARIABLE, "").split(",") if entry.strip()]
    if class_path not in entries:
        os.environ[CALLBACKS_VARIABLE] = ",".join([*entries, class_path])


def default_barrier_timeout(timeout_s: float) -> str:
    """In the controller: give ``ray.train.report`` a timeout unless the user set one. Return the one in force."""
    return os.environ.setdefault(constants.COLLECTIVE_TIMEOUT_S_ENV_VAR, str(timeout_s))


def storage_of(run_context: Any) -> tuple[Any, str]:
    """Return the run's file system and folder."""
    storage = run_context.run_config.storage_context
    return storage.storage_filesystem, storage.experiment_fs_path


def controller_of_this_worker() -> Any:
    return get_train_context().controller_actor


def reports_so_far() -> int:
    return int(get_train_context().report_call_index)


def ending_of(state: Any) -> str | None:
    """Return "finished" or "failed" for the controller state that ends a run, and None for any other."""
    if type(state).__name__ != "ShuttingDownState":
        return None
    return "finished" if type(state.next_state).__name__ == "FinishedState" else "failed"


def is_draining(poll_status: Any) -> bool:
    return poll_status.get_preemption_info() is not None


def show_in_full(poll_status: Any, rank: int) -> None:
    """Keep Ray from cutting the middle out of a rank's error. It spares those of workers that still run."""
    poll_status.worker_statuses[rank].running = True
