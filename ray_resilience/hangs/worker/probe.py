"""The watchdog's end in each worker."""

import contextlib
import types
from collections.abc import Iterator, Mapping, Sequence

from ray_resilience import context
from ray_resilience._compat.ray import train as ray_train
from ray_resilience.hangs import frozen
from ray_resilience.hangs.status import RankStatus, Wait
from ray_resilience.hangs.worker.sampler import Sampler

_RAYS_BARRIER = "Ray's barrier"
_sensor: Sampler | None = None


@contextlib.contextmanager
def watching_this_thread() -> Iterator[None]:
    global _sensor
    _sensor = sensor = Sampler(_meetings)
    frozen.mark_training_thread()
    yield
    sensor.has_returned = True


def read() -> RankStatus:
    """Called by the controller, on the worker's main thread."""
    return RankStatus() if _sensor is None else _sensor.read()


def _meetings(frames: Sequence[types.FrameType]) -> tuple[Mapping[str, int], Wait | None]:
    worker = context.current()
    entered, everyone = (
        {_RAYS_BARRIER: ray_train.barriers_entered(), **worker.rpc.agreements_entered()},
        range(worker.world_size),
    )
    if call := ray_train.barrier_in(frames):
        return entered, Wait(_RAYS_BARRIER, entered[_RAYS_BARRIER], everyone, call)
    if _sensor is not None and (purpose := worker.rpc.awaited_by(_sensor.thread_id)) in entered:
        return entered, Wait(str(purpose), entered[str(purpose)], everyone, str(purpose))
    return entered, None
