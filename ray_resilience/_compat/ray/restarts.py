"""Has the controller start an attempt's actors on spares. The controller process serves this one run alone."""

import contextlib
import functools
import sys
import threading
import time
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray._private.worker import global_worker
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError
from ray.train.v2._internal.execution.worker_group import worker_group

from ray_resilience._compat.ray import gpus as ray_gpus, spares as ray_spares
from ray_resilience.log import logger

_WATCHER_MODULE = "ray.train.v2._internal.callbacks.preemption_callback"
_NO_ANSWER = "The start on spare processes took too long. The next start is a cold one."


def _controller() -> Any:
    return global_worker.actors[global_worker.actor_id]


def would_retry_a_failure() -> bool:
    policy = _controller()._failure_policy
    limit = policy.failure_config.max_failures
    return bool(limit == -1 or policy._worker_group_failures < limit)


def would_retry_a_preemption() -> bool:
    policy = _controller()._failure_policy
    limit = getattr(policy.failure_config, "max_preemption_failures", 0)
    return bool(limit == -1 or getattr(policy, "_preemption_failures", 0) < limit)


def helper_count() -> int:
    """Return how many actors Ray starts for each attempt, beside the workers."""
    return 1 + (_WATCHER_MODULE in sys.modules)


@dataclass(frozen=True)
class Hooks:
    """The set-up hooks by which an attempt's actors match their spares, and how long their start may take."""

    workers: str
    helpers: str | None
    timeout_s: float


def start_on_spares(take: Callable[[], Hooks | None]) -> None:
    """Call while the controller starts. ``take`` is called for each attempt, once Ray has found room for it."""
    group_class: Any = worker_group.WorkerGroup
    barrier_class, create, merge = (
        worker_group.SynchronizationActor,
        group_class._create_workers,
        group_class._get_worker_runtime_env,
    )
    attempt = types.SimpleNamespace(hooks=None, barrier=None)

    def helper_options() -> dict[str, Any]:
        if attempt.hooks is None or attempt.hooks.helpers is None:
            return {}
        here = {ray_gpus.NODE_LABEL: ray_gpus.this_node()}
        return {"runtime_env": ray_spares.with_hook({}, attempt.hooks.helpers), "label_selector": here}

    def barrier_options(**options: Any) -> Any:
        attempt.hooks = take()  # The barrier is an attempt's first actor.

        def remote(**arguments: Any) -> Any:
            attempt.barrier = barrier_class.options(**options | helper_options()).remote(**arguments)
            return attempt.barrier

        return types.SimpleNamespace(remote=remote)

    def runtime_env(custom_runtime_env: Any) -> Any:
        merged = merge(custom_runtime_env)
        return merged if attempt.hooks is None else ray_spares.with_hook(merged, attempt.hooks.workers)

    def create_in_time(group: Any, count: int, placement_group: Any, *args: Any, **kwargs: Any) -> Any:
        if attempt.hooks is None:
            return create(group, count, placement_group, *args, **kwargs)
        # Ray would wait for good for a spare that hangs. It starts again when the actors go with their group.
        deadline = time.monotonic() + attempt.hooks.timeout_s
        timer = threading.Timer(attempt.hooks.timeout_s, _give_up, (placement_group, attempt.hooks.timeout_s))
        timer.daemon = True
        timer.start()
        try:
            workers = create(group, count, placement_group, *args, **kwargs)
        except ray.exceptions.RayError as error:
            if time.monotonic() < deadline:
                raise
            # An actor that had no process yet is "unschedulable", with which Ray would end the run.
            raise WorkerGroupStartupFailedError(_NO_ANSWER) from error
        finally:
            timer.cancel()
        if helper_options() and not _answers(attempt.barrier, attempt.hooks.timeout_s):
            raise WorkerGroupStartupFailedError(_NO_ANSWER)
        return workers

    worker_group.SynchronizationActor = types.SimpleNamespace(options=barrier_options)
    group_class._get_worker_runtime_env = staticmethod(runtime_env)
    group_class._create_workers = create_in_time
    if (watcher := sys.modules.get(_WATCHER_MODULE)) is not None:
        vars(watcher)["ray"] = _RayWithOptions(helper_options)


def _give_up(placement_group: Any, timeout_s: float) -> None:
    logger.warning("The workers did not start on spare processes within %.0f s. Starting them cold.", timeout_s)
    with contextlib.suppress(ray.exceptions.RayError):
        ray.util.remove_placement_group(placement_group)


def _answers(actor: Any, timeout_s: float) -> bool:
    with contextlib.suppress(ray.exceptions.RayError):
        return bool(ray.get(actor.__ray_ready__.remote(), timeout=timeout_s))
    return False


class _RayWithOptions:
    def __init__(self, options: Callable[[], dict[str, Any]]) -> None:
        self._options = options

    def __getattr__(self, name: str) -> Any:
        return functools.partial(ray.remote, **self._options()) if name == "remote" else getattr(ray, name)
