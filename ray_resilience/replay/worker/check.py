"""Fingerprints the steps after each save, and after a resume compares them with those of the attempt before."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray_resilience._compat.ray import train as ray_train
from ray_resilience._compat.torch import autograd
from ray_resilience.attempt import WorkerAttempt
from ray_resilience.errors import explain
from ray_resilience.log import warn_once
from ray_resilience.replay import protocol
from ray_resilience.replay.protocol import Fingerprint, Result
from ray_resilience.replay.worker import digests, journal
from ray_resilience.rpc.worker import RpcClient

# Steps that are too short to pay for a fingerprint each get one now and then, once the allowance is spent.
_SHARE_OF_TIME = 0.001
_ALLOWANCE_S = 0.05
# One stall can spend the allowance for minutes. These cost little beside their save, and show most differences.
_ALWAYS_AFTER_A_SAVE = 4
# Of all ranks together, through the controller.
_MOST_EXCHANGED = 1 << 17

_Digests = tuple[int, tuple[int, int, int, int]]
Watch = Callable[[], contextlib.AbstractContextManager[None]]


class ReplayCheck:
    """A framework's adapter calls ``step``. In a plain loop, our loaders call ``WorkerAttempt.on_batch``."""

    def __init__(self, worker: WorkerAttempt) -> None:
        self._worker, self._rpc = worker, worker.get(RpcClient)
        self._journal: journal.Journal | None = None
        self._is_on = True
        self._save: int | None = None
        self._saved_step = self._since_save = self._since_resume = self._exchanges = 0
        self._batches_per_step = 1
        self._expected: dict[int, Fingerprint] = {}
        self._last_equal: int | None = None
        self._candidate: tuple[int, _Digests | None] | None = None
        self._generators: tuple[int, ...] | None = None
        self._in_use = self._owed = 0
        self._affordable_from = time.perf_counter() - _ALLOWANCE_S / _SHARE_OF_TIME
        worker.on_return.insert(0, self.conclude)

    def keep_in(self, folder: Path, watch: Watch) -> None:
        """Call it first. ``watch`` puts the deadline on each use of that folder's disk."""
        if self._journal is None:
            self._folder, self._watch, self._journal = folder, watch, journal.Journal(folder, self._worker.rank)
            self._worker.on_close(self._journal.close)
            self._worker.on_batch = self._batch

    def saved(self, name: str, step: int) -> None:
        self._settle_candidate()
        steps = step - self._saved_step
        if steps > 0 and self._since_save >= steps and self._since_save % steps == 0:
            self._batches_per_step = self._since_save // steps
        self._save, self._saved_step, self._since_save = journal.key_of(name, self._worker.world_size), step, 0
        self._owed = _ALWAYS_AFTER_A_SAVE

    def resumed(self, name: str, step: int, compare: bool = True) -> None:
        """On every rank."""
        self.conclude()
        self._since_save = self._since_resume = 0
        self._generators = None
        self.saved(name, step)
        if compare:
            self._exchanges += 1
            own = self._rpc.collective(protocol.EXCHANGE, (self._exchanges, step, self._on_this_node()))
            self._expected, self._last_equal = {each.index: each for each in own}, None

    def may_have_resumed(self, name: str, step: int) -> None:
        """On every rank. A folder that is asked for after this attempt's first save is not one to resume from."""
        if self._save is None:
            self.resumed(name, step)

    def follow_steps(self) -> None:
        """Until ``follow_loaders``, an adapter calls ``step``."""
        self.conclude()
        self._save = self._worker.on_batch = None

    def follow_loaders(self) -> None:
        self.conclude()
        self._save, self._worker.on_batch = None, self._batch

    def step(self, number: int, batches: Any) -> None:
        self._count(self._digests(batches), number)

    def conclude(self) -> None:
        """No more steps will be compared."""
        self._settle_candidate()
        if self._expected:
            self._expected = {}
            self._rpc.notify(protocol.RESULT, Result(self._exchanges, self._last_equal))

    def _batch(self, batch: Any, begins_a_pass: bool) -> None:
        self._settle_candidate()
        if begins_a_pass:
            self._generators = None  # Beginning a pass draws a seed, even where nothing uses it.
        self._candidate = autograd.operations_recorded(), self._digests(batch)

    def _settle_candidate(self) -> None:
        """A batch counts once a forward pass has followed it. So those that are skipped or evaluated do not."""
        if self._candidate is not None:
            (operations, found), self._candidate = self._candidate, None
            if autograd.operations_recorded() > operations:
                self._count(found, self._saved_step + self._since_save // self._batches_per_step + 1)

    def _digests(self, batch: Any) -> _Digests | None:
        started = time.perf_counter()
        is_affordable = started >= self._affordable_from and self._since_save < journal.STEPS_PER_SAVE
        is_due, self._owed = is_affordable or self._owed > 0, self._owed - 1
        if not (self._is_on and (is_due or self._since_resume in self._expected)):
            return None
        try:
            return digests.of_batch(batch), digests.of_generators()
        except Exception as error:
            self._turn_off(error)
            return None
        finally:
            self._pay_since(started)

    def _count(self, found: _Digests | None, step: int) -> None:
        index, then = self._since_save, self._expected.pop(self._since_resume, None)
        self._since_save += 1
        self._since_resume += 1
        if found is None:
            return
        started, (batch, generators) = time.perf_counter(), found
        for bit, (before, after) in enumerate(zip(self._generators or generators, generators, strict=True)):
            self._in_use |= (before != after) << bit
        self._generators, now = generators, Fingerprint(index, step, batch, *generators, self._in_use)
        if self._save is not None and self._journal is not None and index < journal.STEPS_PER_SAVE:
            try:
                with self._watch():
                    self._journal.write(self._save, now)
            except OSError as error:
                self._turn_off(error)
        self._pay_since(started)
        if then is not None:
            self._compare(then, now)

    def _compare(self, then: Fingerprint, now: Fingerprint) -> None:
        self._last_equal = then.step
        if (differences := protocol.differences(then, now)) or not self._expected:
            self._expected = {}
            self._rpc.notify(protocol.RESULT, Result(self._exchanges, then.step, differences))

    def _on_this_node(self) -> dict[int, list[Fingerprint]]:
        assert self._save is not None
        with contextlib.suppress(OSError, ValueError), self._watch():
            found = journal.read(self._folder, self._save) if ray_train.is_first_on_its_node() else {}
            return {rank: each[: max(16, _MOST_EXCHANGED // self._worker.world_size)] for rank, each in found.items()}
        return {}

    def _pay_since(self, started: float) -> None:
        earliest = started - _ALLOWANCE_S / _SHARE_OF_TIME
        self._affordable_from = max(self._affordable_from, earliest) + (time.perf_counter() - started) / _SHARE_OF_TIME

    def _turn_off(self, error: Exception) -> None:
        self._is_on = False
        warn_once(f"Training goes on, but resumes are no longer checked on {self._worker.who}: {explain(error)}")
