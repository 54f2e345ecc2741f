"""The run's stored checkpoints, kept in step with Ray's list of them."""

import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from ray_resilience._compat.ray import snapshot as ray_snapshot
from ray_resilience.checkpoint.controller import policy
from ray_resilience.checkpoint.format import catalog, names
from ray_resilience.checkpoint.format.manifest import MANIFEST_FILE, Manifest
from ray_resilience.errors import DamagedCheckpointError, ResilienceError, StorageError
from ray_resilience.log import logger
from ray_resilience.storage import Store
from ray_resilience.threads import in_background

# The end of a run waits no longer for one removal. The next launch takes it up again.
_REMOVAL_S = 60.0


class Registry(Protocol):
    """Ray's list of checkpoints. ``_compat.ray_registry`` explains each member."""

    score_attribute: str | None
    higher_is_better: bool

    def divert_storage_work(self, on_change: Callable[[bytes, list[str]], None]) -> None: ...
    def registered(self) -> dict[str, dict[str, Any]]: ...
    def register(self, name: str, metrics_by_rank: list[dict[str, Any]], reports_before: int | None = None) -> None: ...


class Shelf:
    """Ray decides what to drop. A dropped folder is "retired", and is deleted here once no resume can need it.

    Removals have a thread of their own, so one that fails or hangs holds up neither an upload nor Ray's list.

    Attributes:
        changed: Guards the state of the shelf, the uploader and the attempt, and signals every change of it.
        damaged: Checkpoints that failed verification in this attempt, with the reason.
        also_needed: Returns names that saves outside the store refer to.
    """

    def __init__(self, store: Store, registry: Registry) -> None:
        self.store = store
        self.registry = registry
        self.ranking = policy.Ranking(registry.score_attribute, registry.higher_is_better)
        self.changed = threading.Condition()
        self.damaged: dict[str, str] = {}
        self.also_needed: Callable[[], set[str]] = set
        self.on_failure: Callable[[Exception], None] = lambda _: None
        self.run_id, self.launch = catalog.begin_launch(store)
        listing, registered = catalog.scan(store), registry.registered()
        self.stored = listing.whole
        self.unreadable = listing.unreadable
        self.uploading = listing.uploading
        for name in filter(names.is_ours, registered.keys() - self.stored.keys()):
            self.unreadable.setdefault(name, DamagedCheckpointError(f"{MANIFEST_FILE} is missing"))
        self._retired = listing.retired - registered.keys()
        self._unmarked: set[str] = set()
        self._ended_uploads: set[str] = set()
        self._removing: tuple[str, float] | None = None
        self._snapshot: bytes | None = None
        # Until a new checkpoint is stored, nobody knows which of the old ones is the last good one.
        self._may_delete = False
        self._closed = False
        self._failure: ResilienceError | None = None
        registry.divert_storage_work(self._note_change)
        in_background(self._write_snapshots)
        in_background(self._remove_folders)
        for manifest in policy.in_order(self.stored.values()):
            if manifest.name not in registered and manifest.name not in self._retired:
                registry.register(manifest.name, [manifest.metrics] * manifest.world_size)

    def begin_upload(self, name: str) -> None:
        with self.changed:
            self._ended_uploads.discard(name)
            self.changed.wait_for(lambda: self._removing is None or self._removing[0] != name)
            self.uploading.add(name)
        catalog.mark(self.store, catalog.UPLOADING, name)

    def end_upload(self, name: str) -> None:
        """Have the mark of a finished upload cleared, or one that will never be finished removed."""
        with self.changed:
            self.uploading.discard(name)
            self._ended_uploads.add(name)
            self.changed.notify_all()

    def commit(self, manifest: Manifest, metrics_by_rank: list[dict[str, Any]], reports_before: int | None) -> None:
        """Make an uploaded checkpoint exist, then tell Ray."""
        self.store.write(f"{manifest.name}/{MANIFEST_FILE}", manifest.to_bytes())
        with self.changed:
            self.stored[manifest.name] = manifest
            self.unreadable.pop(manifest.name, None)
            self.damaged.pop(manifest.name, None)
            self._may_delete = True
        self.registry.register(manifest.name, metrics_by_rank, reports_before)

    def sound(self) -> list[Manifest]:
        with self.changed:
            return [manifest for name, manifest in self.stored.items() if name not in self.damaged]

    def close(self, patience_s: float) -> None:
        """Finish the housekeeping. Raise if Ray's list of checkpoints could not be written."""
        with self.changed:
            self._failure, deadline = None, time.monotonic() + patience_s
            while self._has_work() and not self._failure and (now := time.monotonic()) < deadline:
                if self._snapshot is None and self._removing is not None and now > self._removing[1] + _REMOVAL_S:
                    break
                self.changed.wait(min(1.0, deadline - now))
            self._closed = True
            self.changed.notify_all()
            if self._snapshot is not None:
                raise StorageError(
                    f"Every uploaded checkpoint is whole, but Ray's list of them could not be written to "
                    f"{self.store.root}. Repair the store and run again under the same name to bring it up to date."
                ) from self._failure

    def _note_change(self, snapshot: bytes, dropped: list[str]) -> None:
        with self.changed:
            self._snapshot = snapshot
            self._unmarked.update(dropped)
            self.changed.notify_all()

    def _deletable(self) -> set[str]:
        spared = policy.needed_to_resume(self.sound(), depth=2) | self.also_needed()
        return {name for name in self._retired - spared if self._may_delete or not self.stored}

    def _next_removal(self) -> tuple[str, str] | None:
        if self._ended_uploads:
            return catalog.UPLOADING, min(self._ended_uploads)
        return (catalog.RETIRED, min(due)) if self._retired and (due := self._deletable()) else None

    def _has_work(self) -> bool:
        return bool(self._snapshot is not None or self._removing or self._next_removal())

    def _write_snapshots(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self._closed or self._snapshot is not None)
                if self._closed or self._snapshot is None:
                    return
                snapshot, dropped = self._snapshot, set(self._unmarked)
            self._write_snapshot(snapshot, dropped)
            with self.changed:
                self.changed.notify_all()

    def _write_snapshot(self, snapshot: bytes, dropped: set[str]) -> None:
        try:
            # Marks first: a folder that is neither listed nor marked would be registered again by the next driver.
            for name in dropped:
                catalog.mark(self.store, catalog.RETIRED, name)
            self.store.overwrite(ray_snapshot.FILE, snapshot)
        except ResilienceError as error:
            self._failure = error
            self.on_failure(error)
            time.sleep(0.1)
            return
        with self.changed:
            self._retired |= dropped
            self._unmarked -= dropped
            if self._snapshot is snapshot:
                self._snapshot = None

    def _remove_folders(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self._closed or self._next_removal())
                if self._closed or (removal := self._next_removal()) is None:
                    return
                kind, name = removal
                (self._retired if kind == catalog.RETIRED else self._ended_uploads).discard(name)
                if kind == catalog.RETIRED:
                    self.stored.pop(name, None)
                    self.unreadable.pop(name, None)
                only_the_mark = name in self.stored or name in self.unreadable
                self._removing = name, time.monotonic()
            try:
                (catalog.unmark if only_the_mark else catalog.remove)(self.store, kind, name)
            except ResilienceError as error:
                if not only_the_mark:
                    logger.warning("%s stays in the store until the next launch. %s", name, error)
            with self.changed:
                self._removing = None
                self.changed.notify_all()
