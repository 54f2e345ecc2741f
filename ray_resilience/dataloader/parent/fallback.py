"""Protection for a loader whose owner did not ask for it, which gives way rather than break the job."""

import functools
from collections.abc import Mapping
from typing import Any

import torch.multiprocessing

from ray_resilience import attempt
from ray_resilience.dataloader.ipc.dataset import SerializedDataset
from ray_resilience.dataloader.parent.context import SafeContext
from ray_resilience.errors import LoaderError
from ray_resilience.log import logger, warn_once

# A fork shares the dataset's memory. Beyond this size, a copy of it per rank may not fit.
_MOST_BYTES = 512 << 20


class SafeIfPossible(SafeContext):
    """Decides when the first iterator starts: a collator that holds the model can be sent only until it is prepared."""

    def __init__(self, prefetch_factor: int, parts: Mapping[str, Any], otherwise: Any, how_to_fork: str) -> None:
        super().__init__((), prefetch_factor)
        self._parts, self._otherwise, self._how_to_fork = parts, otherwise, how_to_fork

    def Queue(self) -> Any:  # type: ignore[override]
        return self._chosen.Queue()

    def Event(self) -> Any:
        return self._chosen.Event()

    def Process(self, target: Any, args: Any) -> Any:
        return self._chosen.Process(target=target, args=args)

    @functools.cached_property
    def _chosen(self) -> Any:
        try:
            SerializedDataset(self._parts, at_most_bytes=_MOST_BYTES)
        except LoaderError as error:
            warn_once(f"This DataLoader stays unprotected: {error}")
            return self._otherwise or torch.multiprocessing
        _announce(self._how_to_fork)
        return SafeContext(self.preload, self.prefetch_factor)


@functools.cache
def _announce(how_to_fork: str) -> None:
    attempt.on_close(_announce.cache_clear)
    logger.info(
        "The Trainer's loader workers start from a fork server, so they do not see changes made at run time to "
        "imported modules or classes. To fork them, %s.",
        how_to_fork,
    )
