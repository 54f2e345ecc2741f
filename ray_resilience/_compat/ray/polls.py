"""Decides when the controller polls its workers. The controller process serves this one run alone."""

import asyncio
import enum
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray._private.worker import global_worker
from ray.core.generated.gcs_pb2 import ActorTableData

from ray_resilience._compat.ray.actors import WorkerHandle


class Poll(enum.Enum):
    """When the controller should next ask its workers."""

    NOW = enum.auto()
    AS_USUAL = enum.auto()
    NOT_YET = enum.auto()


def time_the_polls(when: Callable[[], Poll], pause_s: Callable[[], float]) -> None:
    """Call while the controller starts. Between its polls it then asks ``when``, with pauses."""
    controller = global_worker.actors[global_worker.actor_id]
    poll, interval_s = controller._poll_workers, controller._health_check_interval_s

    async def poll_when_due() -> Any:
        usual = controller._latest_poll_time + interval_s
        while True:
            await asyncio.sleep(pause_s())
            if controller.get_state().is_terminal():
                ray.actor.exit_actor()
            if (answer := when()) is Poll.NOW or (answer is Poll.AS_USUAL and time.monotonic() >= usual):
                controller._latest_poll_time = -math.inf
                return await poll()

    controller._poll_workers = poll_when_due


def dead_ranks(workers: Sequence[WorkerHandle]) -> set[int]:
    """From what Ray has told this process. It asks nobody."""
    return {worker.rank for worker in workers if worker.actor._get_local_state() == ActorTableData.DEAD}
