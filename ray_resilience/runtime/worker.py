"""What runs on each worker before and after the training function."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ray_resilience import context, events
from ray_resilience._compat.ray import train as ray_train
from ray_resilience.errors import ConfigError
from ray_resilience.hangs import frozen
from ray_resilience.hangs.worker import probe, sampler
from ray_resilience.log import logger
from ray_resilience.rpc import RpcClient
from ray_resilience.settings import Settings
from ray_resilience.storage import Store
from ray_resilience.timeouts import groups, nccl


@dataclass(frozen=True)
class Plan:
    """What the controller tells every worker of an attempt."""

    settings: Settings
    attempt: int
    world_size: int
    store: Store
    backend: str
    barrier_timeout: str
    nccl_env: Mapping[str, str]
    driver_environment: Mapping[str, str]


def set_up(plan: Plan, rank: int, who: str) -> tuple[frozen.Process, list[str]]:
    """Prepare this process. Return it with the warnings, which the controller gives once for all ranks."""
    settings = plan.settings
    nccl_settings = nccl.resolve(plan.nccl_env, os.environ, plan.driver_environment, nccl.names_in_config_files())
    objections = [reason for name, value in nccl_settings.items() if (reason := nccl.objection(name, value))]
    if objections and "nccl" in plan.backend.lower():
        raise ConfigError(f"On {who}: {' '.join(objections)} Correct the export, or override it in nccl_env.")
    nccl.apply(nccl_settings)
    blind_spots = sampler.prepare_this_process()
    groups.apply_timeout(settings.timeout_s)
    rpc = RpcClient(ray_train.controller_of_this_worker(), plan.attempt, rank, who)
    context.install(
        context.WorkerContext(settings, rank, plan.world_size, who, plan.store, rpc, ray_train.reports_so_far)
    )
    if rank == 0 and plan.attempt == 1:
        logger.info(
            "ray-resilience settings: backend=%s, timeout_s=%g for every process group, %s s for ray.train.report, "
            "storage_timeout_s=%g, local_dir=%s, NCCL settings=%s",
            *(plan.backend, settings.timeout_s, plan.barrier_timeout, settings.storage_timeout_s, settings.local_dir),
            nccl_settings or "none",
        )
        left = nccl.settings_in(plan.driver_environment).items()
        if names := [
            name for name, value in left if nccl.describes_one_machine(name, value) and name not in os.environ
        ]:
            logger.info("These describe the driver's machine, and reach workers only through nccl_env: %s", names)
    events.send_to(functools.partial(rpc.notify, events.TOPIC))
    ineffective = groups.ineffective_timeouts({**plan.driver_environment, **os.environ}, settings.timeout_s)
    return frozen.prepare_this_process(), objections + ineffective + blind_spots


def around_training_function(inner: Callable[[], Any]) -> Callable[[], Any]:
    """Return the context that the user's function runs in, built on Ray's own."""

    def enter() -> Any:
        return _guarded(inner)

    return enter


@contextlib.contextmanager
def _guarded(inner: Callable[[], Any]) -> Iterator[None]:
    events.note("entered")
    # Ray's local mode (num_workers=0) runs the function on the driver, with no backend.
    worker = context.current_or_none()
    try:
        with probe.watching_this_thread(), inner():
            yield
    except BaseException:
        for finish in worker.on_raise if worker else ():
            with contextlib.suppress(Exception):  # The user's error is the one to report.
                finish()
        raise
    events.note("returned")
    if worker is not None:
        for finish in worker.on_return:
            finish()
        worker.rpc.announce_return()
