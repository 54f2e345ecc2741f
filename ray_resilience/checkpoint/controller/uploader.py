"""Uploads whole saves in order, one at a time, across all attempts of a launch."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from ray_resilience import events
from ray_resilience.checkpoint.controller import policy
from ray_resilience.checkpoint.controller.shelf import Shelf
from ray_resilience.checkpoint.controller.sites import Site, on_each, on_these
from ray_resilience.checkpoint.format.manifest import Manifest
from ray_resilience.checkpoint.node import transfer
from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.errors import DamagedCheckpointError, DiskTimeoutError
from ray_resilience.log import logger
from ray_resilience.threads import in_background

# A burst of quick saves to a fast store is no backlog.
_SKIP_AFTER_S = 3.0
_LAST_KEPT = 2


@dataclass(frozen=True)
class Waiting:
    """A save that is whole on the nodes. It is ``inherited`` if an earlier attempt made it."""

    manifest: Manifest
    metrics_by_rank: list[dict[str, Any]]
    inherited: bool = False
    reports_before: int | None = None
    since: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Backlog:
    """One attempt's saves that are not in the store yet, oldest first."""

    sites: Sequence[Site]
    on_progress: Callable[[], None]
    on_failure: Callable[[Exception], None]
    waiting: dict[str, Waiting] = field(default_factory=dict)
    stopped: bool = False
    hurried: bool = False
    """A node is about to go, so only the newest save and the best are worth the time."""
    held_up_s: float = 0.0
    """How long saves have waited for room since the backlog was last empty."""

    def grace_s(self) -> float:
        """Return how much longer a save may wait for an upload to make room, before another is skipped instead."""
        age_s = max((time.monotonic() - save.since for save in self.waiting.values()), default=0.0)
        return 0.0 if self.hurried else max(0.0, _SKIP_AFTER_S - max(self.held_up_s, age_s))

    def manifests(self) -> list[Manifest]:
        return [save.manifest for save in self.waiting.values()]


class Uploader:
    """One thread serves every attempt, so an upload that an ended attempt began never races with the next one's."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._backlog: Backlog | None = None
        self._current: str | None = None
        self._closed = False
        shelf.also_needed = self._bests_of_waiting_saves
        in_background(self._work)

    def serve(self, backlog: Backlog) -> None:
        with self._shelf.changed:
            self._backlog = backlog
            self._shelf.changed.notify_all()

    def is_idle(self) -> bool:
        return self._current is None and self._next() is None

    def close(self) -> None:
        with self._shelf.changed:
            self._closed = True
            self._shelf.changed.notify_all()

    def add(self, backlog: Backlog, save: Waiting) -> None:
        """Queue a save, and skip those that it supersedes."""
        with self._shelf.changed:
            backlog.waiting[save.manifest.name] = save
            recent = time.monotonic() - (0 if backlog.hurried else _SKIP_AFTER_S)
            self.skip(backlog, except_for={name for name, other in backlog.waiting.items() if other.since > recent})

    def skip(self, backlog: Backlog, except_for: Collection[str] = ()) -> None:
        with self._shelf.changed:
            for name in sorted(self._superseded(backlog, except_for)):
                step = backlog.waiting.pop(name).manifest.step
                logger.info("Saves outrun the uploads: step %d is superseded and will not be stored.", step)
            self._shelf.changed.notify_all()

    def room_taken_by(self, backlog: Backlog) -> int:
        """Count the waiting saves, except those that stay only for being a best one or the last of their series."""
        superseded = len(self._superseded(backlog))
        return superseded + min(len(backlog.waiting) - superseded, 1 + _LAST_KEPT)

    def _superseded(self, backlog: Backlog, except_for: Collection[str] = ()) -> set[str]:
        exempt, last = {*except_for, *filter(None, [self._current])}, 1 if backlog.hurried else _LAST_KEPT
        return policy.superseded(backlog.manifests(), self._shelf.sound(), self._shelf.ranking, exempt, last)

    def _bests_of_waiting_saves(self) -> set[str]:
        return policy.needed_to_resume(self._backlog.manifests(), depth=2) if self._backlog else set()

    def _next(self) -> str | None:
        if self._backlog is None or self._backlog.stopped:
            return None
        return next(iter(self._backlog.waiting), None) or min(self._shelf.uploading, default=None)

    def _work(self) -> None:
        changed = self._shelf.changed
        while True:
            with changed:
                changed.wait_for(lambda: self._closed or self._next())
                backlog, name = self._backlog, self._next()
                if self._closed or backlog is None or name is None:
                    return
                self._current = name
            try:
                if name in backlog.waiting:
                    self._store(backlog, backlog.waiting[name])
                else:
                    self._shelf.end_upload(name)
            except Exception as error:
                backlog.stopped = True
                backlog.on_failure(error)
            with changed:
                self._current = None
                changed.notify_all()

    def _store(self, backlog: Backlog, save: Waiting) -> None:
        shelf, name = self._shelf, save.manifest.name
        try:
            if name not in shelf.stored:
                shelf.begin_upload(name)
                with events.timed("upload", name=name, step=save.manifest.step, bytes=save.manifest.size):
                    self._upload_files(backlog.sites, save.manifest)
                    shelf.commit(save.manifest, save.metrics_by_rank, save.reports_before)
        except (DamagedCheckpointError, DiskTimeoutError) as error:
            if not save.inherited and isinstance(error, DiskTimeoutError):
                raise
            if not save.inherited:
                raise DamagedCheckpointError(
                    f"The save of step {save.manifest.step} changed before it was uploaded: {error}. "
                    "Leave the folder alone after the with block, and check the node's disk."
                ) from error
            logger.warning("Step %d of an earlier attempt cannot be uploaded: %s.", save.manifest.step, error)
            with shelf.changed:
                shelf.damaged[name] = str(error)
        with shelf.changed:
            del backlog.waiting[name]
            backlog.held_up_s *= bool(backlog.waiting)
            shelf.changed.notify_all()
        shelf.end_upload(name)
        backlog.on_progress()

    def _upload_files(self, sites: Sequence[Site], manifest: Manifest) -> None:
        held, remaining = on_each(sites, Disk.held, manifest), list(manifest.files)
        reasons = ["one of its files is on no node"]
        while remaining:
            shares = policy.share_out(remaining, held)
            if shares is None:
                raise DamagedCheckpointError(reasons[-1])
            arguments = {site: (self._shelf.store, manifest, entries) for site, entries in shares.items()}
            # Each write has the store's deadline.
            results, remaining = on_these(arguments, transfer.upload, extra_s=math.inf), []
            for site, entries in shares.items():
                failed = results.get(site, {entry.path: "the node has gone" for entry in entries})
                held[site] -= failed.keys()
                remaining += [entry for entry in entries if entry.path in failed]
                reasons += [f"at {site.remote.who}, {reason}" for reason in failed.values()]
