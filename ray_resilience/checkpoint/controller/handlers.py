"""What the controller does on each checkpoint message from one attempt's workers."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from ray_resilience.checkpoint import protocol
from ray_resilience.checkpoint.controller import planner
from ray_resilience.checkpoint.controller.attempt import CheckpointAttempt
from ray_resilience.checkpoint.controller.index import CheckpointIndex
from ray_resilience.checkpoint.format import names
from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.checkpoint.protocol import FetchRequest, Progress, Stage
from ray_resilience.checkpoint.worker import session
from ray_resilience.errors import ResilienceError
from ray_resilience.rpc import OneEach, RpcServer
from ray_resilience.threads import in_background, map_in_parallel

_PROGRESS_ANSWER_S = 30.0
_POLL_S = 0.5
# The others may be in a collective, waiting for the rank that has raised. They then never come.
_TO_BEGIN_S = 5.0
_STANDSTILL_S = 60.0


class RequestHandlers:
    """Answers one attempt's workers. The first of them to ask opens the attempt.

    Attributes:
        stalled_disks: Errors by rank. Such a rank's training thread may be stuck, and unable to raise its own.
        is_finishing_a_save: A rank has raised, and waits while the others write their part of its last save.
    """

    def __init__(
        self, server: RpcServer, open_attempt: Callable[["RequestHandlers"], tuple[CheckpointIndex, CheckpointAttempt]]
    ) -> None:
        self.server = server
        self.disks: list[Disk] = []
        self.stalled_disks: dict[int, Exception] = {}
        self.is_finishing_a_save = False
        self._open_attempt = open_attempt
        self._opening: Future[tuple[CheckpointIndex, CheckpointAttempt]] | None = None
        self._lock = threading.Lock()
        self._planner = planner.Planner()
        server.handlers.update(
            {
                protocol.ASSIGN: lambda local_plans: OneEach(self._planner.assign(local_plans)),
                protocol.COMMIT: lambda _, commit: self._attempt.receive(commit),
                protocol.DISK_STALLED: self._note_stalled_disk,
                protocol.FOREIGN: self._foreign,
                protocol.NEWEST: lambda votes: self._attempt.newest(*max(votes)),
                protocol.FIND: lambda votes: self._attempt.find(*votes[0]),
                protocol.FETCH: self._fetch,
            }
        )
        server.shared_handlers.update(
            {
                protocol.OPEN: self._open,
                protocol.ROOM: lambda save: self._attempt.await_room(save),
                protocol.WAIT: lambda saves: self._attempt.wait_until_stored(saves),
                protocol.FLUSH: lambda saves: self._attempt.flush(saves),
                protocol.RAISING: self._await_last_save,
            }
        )

    @property
    def _attempt(self) -> CheckpointAttempt:
        return self._opened()[1]

    def _opened(self) -> tuple[CheckpointIndex, CheckpointAttempt]:
        with self._lock:
            self._opening = self._opening or in_background(self._open_attempt, self)
        return self._opening.result()

    def _open(self, _: None) -> OneEach:
        launch = self._opened()[0].launch
        return OneEach(protocol.Opened(launch, self.server.attempt, disk) for disk in self.disks)

    def _note_stalled_disk(self, rank: int, error: Exception) -> None:
        self.stalled_disks[rank] = error
        self._attempt.fail(error)

    def _foreign(self, _rank: int, _: None) -> dict[str, dict[str, Any]]:
        registered = self._opened()[0].registry.registered()
        return {name: metrics for name, metrics in registered.items() if not names.is_ours(name)}

    def _fetch(self, votes: Sequence[tuple[FetchRequest, bool]]) -> dict[str, int]:
        return dict(self._attempt.fetch([request for request, _ in votes], pin=votes[0][1]))

    def _await_last_save(self, save: int) -> None:
        """Hold a rank's exception back from Ray, which would end the others, until they have written that save."""
        attempt, last = self._attempt, list[Progress]()
        started = moved_at = time.monotonic()
        with contextlib.suppress(ResilienceError):
            while not attempt.is_written(save, within_s=_POLL_S):
                if (ranks := self._progress_of(save)) != last:
                    last, moved_at = ranks, time.monotonic()
                stage = min(rank.stage for rank in ranks)
                self.is_finishing_a_save |= stage > Stage.NOT_BEGUN
                # In the background, the disks' and the collectives' own deadlines hold.
                deadlines = {Stage.NOT_BEGUN: started + _TO_BEGIN_S, Stage.IN_TRAINING_THREAD: moved_at + _STANDSTILL_S}
                if time.monotonic() > deadlines.get(stage, math.inf):
                    return

    def _progress_of(self, save: int) -> list[Progress]:
        return map_in_parallel(
            lambda rank: self.server.call(rank, session.progress_of, save, timeout_s=_PROGRESS_ANSWER_S),
            range(len(self.server.workers)),
            width=64,
        )
