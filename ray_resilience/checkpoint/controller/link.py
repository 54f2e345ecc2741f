"""Routes one attempt's checkpoint messages."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from ray_resilience.checkpoint import protocol
from ray_resilience.checkpoint.controller import last_save, planner
from ray_resilience.checkpoint.controller.attempt import Attempt
from ray_resilience.checkpoint.controller.shelf import Shelf
from ray_resilience.checkpoint.format import names
from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.checkpoint.protocol import FetchRequest
from ray_resilience.checkpoint.worker import session
from ray_resilience.rpc import OneEach, RpcServer
from ray_resilience.threads import in_background, map_in_parallel

_PROGRESS_ANSWER_S = 30.0


class Link:
    """Answers one attempt's workers. The first of them to ask opens the attempt.

    Attributes:
        stalled_disks: Errors by rank. Such a rank's training thread may be stuck, and unable to raise its own.
        is_finishing_a_save: A rank has raised, and waits while the others write their part of its last save.
    """

    def __init__(self, server: RpcServer, open_attempt: Callable[["Link"], tuple[Shelf, Attempt]]) -> None:
        self.server = server
        self.disks: list[Disk] = []
        self.stalled_disks: dict[int, Exception] = {}
        self.is_finishing_a_save = False
        self._last_saves: dict[int, Future[None]] = {}
        self._open_attempt = open_attempt
        self._opening: Future[tuple[Shelf, Attempt]] | None = None
        self._lock = threading.Lock()
        server.handlers.update(
            {
                protocol.OPEN: self._open,
                protocol.COMMIT: lambda _, commit: self._opened()[1].receive(commit),
                protocol.ROOM: lambda _, save: self._opened()[1].await_room(save),
                protocol.RAISING: self._await_last_save,
                protocol.DISK_STALLED: self._note_stalled_disk,
                protocol.FLUSH: lambda _, saves: self._opened()[1].flush(saves),
                protocol.WAIT: lambda _, saves: self._opened()[1].wait_until_stored(saves),
                protocol.ASSIGN: lambda offers: OneEach(planner.assign(offers)),
                protocol.FOREIGN: self._foreign,
                protocol.NEWEST: lambda votes: self._opened()[1].newest(*max(votes)),
                protocol.FIND: lambda votes: self._opened()[1].find(*votes[0]),
                protocol.FETCH: self._fetch,
            }
        )

    def _opened(self) -> tuple[Shelf, Attempt]:
        with self._lock:
            self._opening = self._opening or in_background(self._open_attempt, self)
        return self._opening.result()

    def _open(self, rank: int, _: None) -> protocol.Opened:
        return protocol.Opened(self._opened()[0].launch, self.server.attempt, self.disks[rank])

    def _note_stalled_disk(self, rank: int, error: Exception) -> None:
        self.stalled_disks[rank] = error
        self._opened()[1].fail(error)

    def _await_last_save(self, _rank: int, save: int) -> None:
        server, attempt = self.server, self._opened()[1]

        def progress() -> list[protocol.Progress]:
            return map_in_parallel(
                lambda worker: server.call(worker.rank, session.progress_of, save, timeout_s=_PROGRESS_ANSWER_S),
                server.workers,
                width=64,
            )

        def on_all_begun() -> None:
            self.is_finishing_a_save = True

        with self._lock:  # One watch serves all ranks that raise.
            if save not in self._last_saves:
                self._last_saves[save] = in_background(last_save.await_save, attempt, save, progress, on_all_begun)
        self._last_saves[save].result()

    def _foreign(self, _rank: int, _: None) -> dict[str, dict[str, Any]]:
        registered = self._opened()[0].registry.registered()
        return {name: metrics for name, metrics in registered.items() if not names.is_ours(name)}

    def _fetch(self, votes: Sequence[tuple[FetchRequest, bool]]) -> dict[str, int]:
        return dict(self._opened()[1].fetch([wish for wish, _ in votes], pin=votes[0][1]))
