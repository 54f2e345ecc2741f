"""One attempt's checkpoints, from the ranks' commits to the store and back."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

from ray_resilience.checkpoint.controller import policy, sealing
from ray_resilience.checkpoint.controller.restorer import Restorer
from ray_resilience.checkpoint.controller.shelf import Shelf
from ray_resilience.checkpoint.controller.sites import Site, on_each, on_these
from ray_resilience.checkpoint.controller.uploader import Backlog, Uploader
from ray_resilience.checkpoint.format import names
from ray_resilience.checkpoint.format.manifest import Manifest
from ray_resilience.checkpoint.format.rank_commit import RankCommit
from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.checkpoint.protocol import FetchRequest
from ray_resilience.errors import AgreementError, StorageError, WorkerLostError
from ray_resilience.log import logger
from ray_resilience.threads import in_background

_MOST_ON_A_DISK = 5


class Ranks(Protocol):
    """What is known of the ranks beyond their saves."""

    @property
    def returned(self) -> Collection[int]: ...
    def who(self, ranks: Iterable[int]) -> str: ...


class Attempt:
    """Starts by taking over what earlier attempts left on the disks. Its first failure is final."""

    def __init__(
        self,
        shelf: Shelf,
        uploader: Uploader,
        number: int,
        sites: Sequence[Site],
        ranks: Ranks,
        timeout_s: float,
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.failure: Exception | None = None
        self._shelf, self._uploader, self._ranks = shelf, uploader, ranks
        self._timeout_s, self._on_failure = timeout_s, on_failure
        self._writers = [site for site in sites if site.ranks]
        self._world_size = sum(len(site.ranks) for site in sites)
        self._backlog = Backlog(sites, on_progress=self._prune, on_failure=self.fail)
        self._restorer = Restorer(shelf, self._backlog)
        self._commits: dict[int, dict[int, RankCommit]] = collections.defaultdict(dict)
        self._sealed = self._pruned_after = 0
        self._room_for = self._room_wanted_for = 0
        self._last_sealed: str | None = None
        self._lent: str | None = None
        self._being_read: str | None = None
        self._disks_busy = threading.Lock()

        if self._writers:
            shelf.damaged.clear()
        shelf.on_failure = self.fail
        surveys = on_these({site: (shelf.launch, number, site.ranks) for site in sites}, Disk.take_over)
        self._on_disks = {name for survey in surveys.values() for name in survey.leftovers}
        inherited, self._incomplete = sealing.inherit(shelf, surveys)
        if not inherited and not shelf.stored:
            # A retry has just lost that node, and may start afresh. A new driver may only have been placed elsewhere.
            for name, was_whole in self._incomplete.items():
                if was_whole and names.position_of(name).launch < shelf.launch:
                    shelf.damaged[name] = "it was never uploaded, and part of it is on a node outside this run"
        for save in inherited:
            uploader.add(self._backlog, save)
        self._prune()
        uploader.serve(self._backlog)
        if self._writers:
            in_background(self._seal_in_order)

    def receive(self, commit: RankCommit) -> None:
        with self._shelf.changed:
            self._commits[names.position_of(commit.name).save][commit.rank] = commit
            self._shelf.changed.notify_all()

    def await_room(self, save: int) -> int:
        """Wait until the disks may take that save. Return the last one that needs no asking."""
        with self._shelf.changed:
            self._room_wanted_for = max(self._room_wanted_for, save)
            self._shelf.changed.notify_all()
        self._wait(lambda: self._room_for >= save)
        return self._room_for

    def is_written(self, save: int, within_s: float) -> bool:
        """Wait until all ranks have left their commit for that save, or one has abandoned it."""

        def is_settled() -> bool:
            commits = self._commits.get(save, {}).values()
            return self._sealed >= save or len(commits) == self._world_size or any(r.abandoned for r in commits)

        return self._wait(is_settled, within_s)

    def flush(self, saves: int, timeout_s: float | None = None) -> bool:
        """Wait until that many saves, and all inherited ones, are stored or superseded."""
        return self._wait(lambda: self._pruned_after >= saves and self._uploader.is_idle(), timeout_s)

    def wait_until_stored(self, saves: int) -> None:
        """As ``flush``, without waiting for old copies to be removed."""
        self._wait(lambda: self._sealed >= saves and not self._backlog.waiting)

    def newest(self, series: int, saves: int) -> Manifest | None:
        self._wait(lambda: self._sealed >= saves)
        return self._restorer.newest(series)

    def find(self, name: str, saves: int) -> Manifest:
        self._wait(lambda: self._sealed >= saves)
        return self._restorer.find(name)

    def fetch(self, wishes: Sequence[FetchRequest], pin: bool) -> collections.Counter[str]:
        """Fetch a checkpoint. It stays on the disks until the next save, or if it is lent, until another is."""
        name = wishes[0].name
        with self._disks_busy:
            self._on_disks.add(name)
            sources = self._restorer.fetch(self._restorer.find(name), wishes)
            self._being_read, self._lent = name, name if pin else self._lent
            return sources

    def hurry(self) -> None:
        self._backlog.hurried = True

    def unstored_bytes(self) -> int:
        with self._shelf.changed:
            return sum(manifest.size for manifest in self._backlog.manifests())

    def leave_only_unstored_saves(self) -> None:
        """At the end of a run: free the disks of everything that the store has too, or has something newer than."""
        with self._shelf.changed:
            stored_its_own = self._last_sealed in self._shelf.stored
            keep = self._backlog.waiting.keys() - self._shelf.stored.keys() | self._in_doubt()
        if keep & self._on_disks:
            on_each(self._backlog.sites, Disk.prune, self._on_disks - keep, ())
        else:
            for site in self._backlog.sites:
                site.dropped &= not stored_its_own  # Whatever it holds is older.
            on_each(self._backlog.sites, Disk.clear)

    def end(self) -> None:
        with self._shelf.changed:
            self.failure = self.failure or WorkerLostError("The attempt has ended.")
            self._backlog.stopped = True
            self._shelf.changed.notify_all()

    def fail(self, error: Exception) -> None:
        if isinstance(error, StorageError) and self._writers:
            error = StorageError(
                f"{error} The checkpoints that are not stored yet stay in {self._writers[0].disk.root} on each node, "
                "and a retry or a rerun under the same name resumes from them."
            )
        with self._shelf.changed:
            if self.failure is not None:
                return
            self.failure = error
            self._shelf.changed.notify_all()
        self._on_failure(error)

    def _wait(self, condition: Callable[[], bool], timeout_s: float | None = None) -> bool:
        # Needs no deadline of its own: sealing and uploading fail the attempt when they pass theirs.
        with self._shelf.changed:
            done = self._shelf.changed.wait_for(lambda: self.failure or condition(), timeout_s)
            if self.failure is not None:
                raise self.failure
            return bool(done)

    def _seal_in_order(self) -> None:
        try:
            while True:
                self._make_room()
                self._seal(self._await_commits(self._sealed + 1))
                with self._shelf.changed:
                    self._sealed += 1
                    del self._commits[self._sealed]
                    self._shelf.changed.notify_all()
                self._prune()
                with self._shelf.changed:
                    self._pruned_after = self._sealed
                    self._shelf.changed.notify_all()
        except Exception as error:
            self.fail(error)

    def _make_room(self) -> None:
        """Return when the next save has begun to arrive. If it must wait for room, that is for a few seconds only."""
        backlog, save = self._backlog, self._sealed + 1
        while self._wait(lambda: save in self._commits or self._room_for < save <= self._room_wanted_for):
            with self._shelf.changed:
                if save in self._commits:
                    return
                started, grace_s = time.monotonic(), backlog.grace_s()
            has_room = self._wait(lambda: self._room_for >= save, grace_s)
            backlog.held_up_s += time.monotonic() - started
            if not has_room:
                self._uploader.skip(backlog)
                self._prune()

    def _await_commits(self, save: int) -> list[RankCommit]:
        commits, deadline = self._commits[save], time.monotonic() + self._timeout_s
        while not self._wait(lambda: len(commits) == self._world_size, timeout_s=0.5):
            with self._shelf.changed:
                missing = set(range(self._world_size)) - commits.keys()
                step = names.position_of(commits[min(commits)].name).step
            if gone := missing.intersection(self._ranks.returned):
                cause = f"{self._ranks.who(gone)} left the training function without it"
            elif missing and time.monotonic() > deadline:
                cause = f"{self._ranks.who(missing)} did not finish it within timeout_s={self._timeout_s:g}"
            else:
                continue
            raise AgreementError(
                f"Every rank must take part in the save of step {step}, but {cause}. "
                "Call the Checkpointer on all ranks, also on those that write nothing."
            )
        return [commits[rank] for rank in range(self._world_size)]

    def _seal(self, commits: list[RankCommit]) -> None:
        name, step = commits[0].name, names.position_of(commits[0].name).step
        if other := next((commit for commit in commits if commit.name != name), None):
            raise AgreementError(
                f"{self._ranks.who([other.rank])} saved step {names.position_of(other.name).step} where rank 0 saved "
                f"step {step}. Save the same steps on all ranks."
            )
        if quitter := next((commit for commit in commits if commit.abandoned), None):
            logger.warning(
                "Step %d is not saved: %s raised %s", step, self._ranks.who([quitter.rank]), quitter.abandoned
            )
        else:
            self._uploader.add(self._backlog, sealing.seal(self._writers, commits))
        with self._disks_busy:
            self._on_disks.add(name)
            self._being_read, self._last_sealed = None, name

    def _in_doubt(self) -> set[str]:
        """Return the saves that cannot be used now, and that a node which did not answer may yet make whole."""
        doubtful = {*self._incomplete, *self._shelf.damaged}
        stored = self._shelf.sound()
        # With nothing stored, the next attempt would take the run for a new one without them.
        return policy.newer_than(stored, doubtful) if stored else doubtful

    def _prune(self) -> None:
        """Keep on the disks only what waits for upload, and what a restart would read."""
        with self._disks_busy:
            with self._shelf.changed:
                stored = self._shelf.sound()
                waiting = [save for save in self._backlog.manifests() if save.name not in self._shelf.damaged]
                keep = {*self._in_doubt(), *self._backlog.waiting, *filter(None, [self._lent, self._being_read])}
                keep |= policy.needed_to_resume([*stored, *waiting], depth=1)
                unwanted, safe = self._on_disks - keep, self._on_disks & keep & {each.name for each in stored}
                # The newest stored checkpoint stays only while no save waits.
                room_for = self._sealed + _MOST_ON_A_DISK - max(1, self._uploader.room_taken_by(self._backlog))
            self._on_disks -= unwanted
            if unwanted or safe:
                with contextlib.suppress(WorkerLostError):
                    on_each(self._backlog.sites, Disk.prune, unwanted, safe)
            with self._shelf.changed:
                self._room_for = max(self._room_for, room_for)
                self._shelf.changed.notify_all()
