"""Ray Train's real checkpoint manager and our registry on top of it, without a controller."""

import asyncio
import threading
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray.train
from ray.train.v2._internal.execution.checkpoint import checkpoint_manager, report_handler

from ray_resilience._compat.ray import manager as ray_manager
from ray_resilience._compat.ray.registry import RayRegistry
from ray_resilience.checkpoint.controller import scores
from ray_resilience.storage import Store

_RAYS_DELETE = checkpoint_manager.delete_fs_path


class LocalManager:
    """What a new driver builds for the run in that folder."""

    def __init__(self, run: Path, **checkpoint_config: Any) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        ray_manager.rank_by(scores.score_in, scores.without_odd_score)
        storage = ray.train.RunConfig(run.name, str(run.parent)).storage_context
        self.store = Store(storage.storage_filesystem, str(run), 5)
        self.manager = checkpoint_manager.CheckpointManager(ray.train.CheckpointConfig(**checkpoint_config), storage)
        group = SimpleNamespace(_callbacks=[report_handler.ReportCallbackHandler([self.manager])])
        self.registry: RayRegistry = self.on_loop(lambda: RayRegistry(group))

    def on_loop(self, function: Callable[[], Any]) -> Any:
        async def run() -> Any:
            return function()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        checkpoint_manager.delete_fs_path = _RAYS_DELETE
