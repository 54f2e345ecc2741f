"""The controller's checkpoint service: connects ``control/`` to the workers and nodes of each attempt."""

import contextlib
import functools
import threading
from collections.abc import Iterable

from ray_resilience._compat import ray_actors
from ray_resilience._compat.ray_actors import NodeHandle
from ray_resilience.channel import Switchboard
from ray_resilience.checkpoint import session
from ray_resilience.checkpoint.control.attempt import Attempt
from ray_resilience.checkpoint.control.link import Link
from ray_resilience.checkpoint.control.shelf import Registry, Shelf
from ray_resilience.checkpoint.control.sites import Site, on_each
from ray_resilience.checkpoint.control.uploader import Uploader
from ray_resilience.checkpoint.node import location
from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.context import Settings
from ray_resilience.errors import ResilienceError, StorageError
from ray_resilience.log import logger
from ray_resilience.storage import Store
from ray_resilience.threads import finishes, in_background, map_in_parallel

_DISK_ANSWER_S = 600.0
_SPARE_ANSWER_S = 20.0
_CLEAN_UP_S = 30.0
# How long a run that has failed for good may go on uploading, before its error is raised.
_SALVAGE_S = 120.0


class CheckpointService:
    """Does nothing, and touches no storage, until a worker first uses a ``Checkpointer``."""

    def __init__(self, store: Store, registry: Registry, settings: Settings) -> None:
        self._store, self._registry, self._settings = store, registry, settings
        self._shelved: tuple[Shelf, Uploader] | None = None
        self._shelving = threading.Lock()
        self._link: Link | None = None
        self._spares: dict[NodeHandle, Disk] = {}
        self._checked_nodes: set[str] = set()
        self._may_hold_unstored_saves = False
        self._store_has_failed = False

    def start_attempt(self, switchboard: Switchboard) -> None:
        self._link = Link(switchboard, self._open_attempt)

    def hurry(self) -> None:
        if self._link is not None and self._link.attempt is not None:
            self._link.attempt.hurry()

    def end_attempt(self, succeeded: bool) -> None:
        link, self._link = self._link, None
        if link is None or link.attempt is None:
            return
        self._store_has_failed = isinstance(link.attempt.failure, StorageError)
        link.attempt.end()
        # A receipt may be on a disk without having reached the controller, so any failure leaves this possible.
        self._may_hold_unstored_saves = not succeeded
        if succeeded:
            finishes(in_background(on_each, link.writers, Disk.clear), _CLEAN_UP_S)
            for node in link.nodes:
                del self._spares[node]

    def close(self, succeeded: bool) -> None:
        """After the last attempt: store what can be stored, and free the nodes' disks."""
        if self._shelved is None:
            return
        shelf, uploader = self._shelved
        if not self._may_hold_unstored_saves:
            finishes(in_background(lambda: on_each(self._spare_sites(), Disk.clear)), _CLEAN_UP_S)
        elif not self._store_has_failed:
            with contextlib.suppress(ResilienceError):
                self._salvage(shelf, uploader)
        uploader.close()
        shelf.close(self._settings.storage_timeout_s if succeeded else _SPARE_ANSWER_S * (not self._store_has_failed))

    def _salvage(self, shelf: Shelf, uploader: Uploader) -> None:
        attempt = Attempt(shelf, uploader, self._spare_sites(), _NoRanks(), _SALVAGE_S, on_failure=lambda _: None)
        if attempt.has_unstored_saves():
            logger.info("Uploading the last checkpoints before the run ends, for up to %.0f s.", _SALVAGE_S)
        try:
            if not attempt.flush(saves=0, timeout_s=_SALVAGE_S):
                logger.warning("Some checkpoints stay on the nodes. A rerun under the same name resumes from them.")
        finally:
            attempt.end()
            attempt.leave_only_unstored_saves()

    def _open_attempt(self, link: Link) -> tuple[Shelf, Attempt]:
        board = link.switchboard
        with self._shelving:
            if self._shelved is None:
                self._store.check_access("")
                shelf = Shelf(self._store, self._registry)
                self._shelved = shelf, Uploader(shelf)
        shelf, uploader = self._shelved
        link.writers = self._writer_sites(link, location.folder_name(self._store, shelf.run_id))
        spares = self._spare_sites(except_for=link.nodes) if self._may_hold_unstored_saves else []

        def announce(error: Exception) -> None:
            for rank in range(len(board.workers)):
                board.post(rank, session.receive_failure, error)

        return shelf, Attempt(shelf, uploader, [*link.writers, *spares], board, self._settings.timeout_s, announce)

    def _writer_sites(self, link: Link, folder: str) -> list[Site]:
        board = link.switchboard
        first_on_node = {worker.node_id: worker.rank for worker in reversed(board.workers)}

        def open_disk(worker: ray_actors.WorkerHandle) -> tuple[Disk, str]:
            is_new = first_on_node[worker.node_id] == worker.rank and worker.node_id not in self._checked_nodes
            arguments = (folder, is_new, board.attempt == 1)
            return board.call(worker.rank, session.open_disk, *arguments, timeout_s=self._settings.timeout_s + 30)

        ranks_by_identity: dict[str, list[int]] = {}
        disks = map_in_parallel(open_disk, board.workers, width=64)
        link.disks = [disk for disk, _ in disks]
        self._checked_nodes |= first_on_node.keys()
        for rank, (_, identity) in enumerate(disks):
            ranks_by_identity.setdefault(identity, []).append(rank)
        sites, patience_s = [], max(self._settings.timeout_s, _DISK_ANSWER_S)
        for ranks in ranks_by_identity.values():
            leader, disk = board.workers[ranks[0]], link.disks[ranks[0]]
            sites.append(Site(disk, tuple(ranks), leader, functools.partial(board.call, leader.rank), patience_s))
            node = NodeHandle(leader.node_id, f"{leader.host} [{leader.ip}]")
            link.nodes.add(node)
            self._spares[node] = disk
        return sites

    def _spare_sites(self, except_for: Iterable[NodeHandle] = ()) -> list[Site]:
        """Return the disks of earlier attempts' nodes."""
        living = ray_actors.living_nodes()
        nodes = [node for node in self._spares.keys() - set(except_for) if node.node_id in living]
        return [Site(self._spares[node], (), node, node.call, _SPARE_ANSWER_S) for node in nodes]


class _NoRanks:
    returned = ()

    def who(self, ranks: Iterable[int]) -> str:
        return "no rank"
