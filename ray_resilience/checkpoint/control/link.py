"""Routes one attempt's checkpoint messages."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from ray_resilience._compat.ray_actors import NodeHandle
from ray_resilience.channel import OneEach, Switchboard
from ray_resilience.checkpoint import names, protocol
from ray_resilience.checkpoint.control import writers
from ray_resilience.checkpoint.control.attempt import Attempt
from ray_resilience.checkpoint.control.shelf import Shelf
from ray_resilience.checkpoint.control.sites import Site
from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.checkpoint.protocol import Wish
from ray_resilience.threads import in_background


class Link:
    """Answers one attempt's workers. The first of them to ask opens the attempt."""

    def __init__(self, switchboard: Switchboard, open_attempt: Callable[["Link"], tuple[Shelf, Attempt]]) -> None:
        self.switchboard = switchboard
        self.writers: list[Site] = []
        self.disks: list[Disk] = []
        self.nodes: set[NodeHandle] = set()
        self._open_attempt = open_attempt
        self._opening: Future[tuple[Shelf, Attempt]] | None = None
        self._lock = threading.Lock()
        switchboard.handlers.update(
            {
                protocol.OPEN: self._open,
                protocol.RECEIPT: lambda _, receipt: self._opened()[1].receive(receipt),
                protocol.FLUSH: lambda _, saves: self._opened()[1].flush(saves),
                protocol.WAIT: lambda _, saves: self._opened()[1].wait_until_stored(saves),
                protocol.ASSIGN: lambda offers: OneEach(writers.assign(offers)),
                protocol.FOREIGN: self._foreign,
                protocol.NEWEST: lambda votes: self._opened()[1].newest(*max(votes)),
                protocol.FIND: lambda votes: self._opened()[1].find(*votes[0]),
                protocol.FETCH: self._fetch,
            }
        )

    @property
    def attempt(self) -> Attempt | None:
        if self._opening is None or not self._opening.done() or self._opening.exception():
            return None
        return self._opening.result()[1]

    def _opened(self) -> tuple[Shelf, Attempt]:
        with self._lock:
            self._opening = self._opening or in_background(self._open_attempt, self)
        return self._opening.result()

    def _open(self, rank: int, _: None) -> protocol.Opened:
        return protocol.Opened(self._opened()[0].launch, self.switchboard.attempt, self.disks[rank])

    def _foreign(self, _rank: int, _: None) -> dict[str, dict[str, Any]]:
        registered = self._opened()[0].registry.registered()
        return {name: metrics for name, metrics in registered.items() if not names.is_ours(name)}

    def _fetch(self, votes: Sequence[tuple[Wish, bool]]) -> dict[str, int]:
        return dict(self._opened()[1].fetch([wish for wish, _ in votes], lend=votes[0][1]))
