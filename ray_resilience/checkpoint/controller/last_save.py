"""Holds a rank's exception back from Ray while the others finish the save that it has made. Ray would end them."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence

from ray_resilience.checkpoint.controller.attempt import Attempt
from ray_resilience.checkpoint.protocol import Progress, Stage
from ray_resilience.errors import ResilienceError

_POLL_S = 0.5
# The others may be in a collective, waiting for the rank that has raised. They then never come.
_TO_BEGIN_S = 5.0
_STANDSTILL_S = 60.0


def await_save(
    attempt: Attempt, save: int, progress: Callable[[], Sequence[Progress]], on_all_begun: Callable[[], None]
) -> None:
    """Return once every rank has written that save, or one is not going to."""
    last: Sequence[Progress] = ()
    started = moved_at = time.monotonic()
    with contextlib.suppress(ResilienceError):
        while not attempt.is_written(save, within_s=_POLL_S):
            if (ranks := progress()) != last:
                last, moved_at = ranks, time.monotonic()
            stage = min(rank.stage for rank in ranks)
            if stage > Stage.NOT_BEGUN:
                on_all_begun()
            # In the background, the disks' and the agreements' own deadlines hold.
            deadlines = {Stage.NOT_BEGUN: started + _TO_BEGIN_S, Stage.IN_TRAINING_THREAD: moved_at + _STANDSTILL_S}
            if time.monotonic() > deadlines.get(stage, math.inf):
                return
