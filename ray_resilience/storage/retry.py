"""Retry an operation on a store that fails or hangs, until a deadline."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Generic, TypeVar

import tenacity

from ray_resilience.errors import ResilienceError, StorageError
from ray_resilience.log import logger
from ray_resilience.storage import secrets
from ray_resilience.threads import in_background

Result = TypeVar("Result")

_STALL_S = 60.0
_CATCH_UP_TRIES = 3
_SLOWEST_BYTES_PER_S = 1e6
_LONGEST_BACKOFF_S = 10.0
_WARNING_INTERVAL_S = 60.0
_last_warning = -_WARNING_INTERVAL_S


class AbsentError(FileNotFoundError):
    """The store answered, and the file is not there. Retrying will not bring it back."""


class _AbandonedError(Exception):
    """Ends a try that nobody waits for any more."""


class Deadline:
    """Shared by all tries at one operation. Progress moves it, unless try after try fails at the same place."""

    def __init__(self, timeout_s: float) -> None:
        self.is_over = False
        self._timeout_s = timeout_s
        self._furthest = self._fruitless_tries = 0
        self._advanced_at = time.monotonic()

    @property
    def left_s(self) -> float:
        return self._advanced_at + self._timeout_s - time.monotonic()

    def advance(self, done: int, is_new_try: bool) -> None:
        self._fruitless_tries += is_new_try
        if done > self._furthest:
            self._furthest, self._fruitless_tries = done, 0
        if self._fruitless_tries <= _CATCH_UP_TRIES:
            self._advanced_at = time.monotonic()

    def postpone(self, seconds: float) -> None:
        self._advanced_at = min(time.monotonic(), self._advanced_at + seconds)


class Try:
    """One try at an operation, which tells through this how it is getting on."""

    def __init__(self, deadline: Deadline) -> None:
        self.is_stalled = False
        self.grace_s: float | None = None
        self._deadline = deadline
        self._done = 0
        self._moved_at = time.monotonic()
        self._paused_at: float | None = None

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._moved_at if self._paused_at is None else 0.0

    def moved(self, amount: int) -> None:
        """Count further bytes or files as done."""
        self._moved_at, self.is_stalled = time.monotonic(), False
        self._deadline.advance(self._done + amount, is_new_try=not self._done)
        self._done += amount

    def stop_if_abandoned(self) -> None:
        """Raise if another try has finished, or the operation has been given up."""
        if self._deadline.is_over:
            raise _AbandonedError

    @contextlib.contextmanager
    def draining(self, size: int) -> Iterator[None]:
        """For a flush or a close that may send ``size`` bytes without a sign of life. It is slow, and not stalled."""
        self.grace_s, self.is_stalled = size / _SLOWEST_BYTES_PER_S, False
        try:
            yield
            self.moved(1)
        finally:
            self.grace_s = None

    def pause(self) -> None:
        """Stop the clock while the caller's code runs. A slow local disk is not the store's fault."""
        self._paused_at = time.monotonic()

    def resume(self) -> None:
        if self._paused_at is not None:
            self._moved_at = time.monotonic()
            self._deadline.postpone(self._moved_at - self._paused_at)
            self._paused_at = None


class _Race(Generic[Result]):
    """The tries that have not ended yet. The first to finish counts, however long ago it began."""

    def __init__(self, operation: Callable[[Try], Result], timeout_s: float, overtake: bool) -> None:
        self.deadline = Deadline(timeout_s)
        self._operation = operation
        self._overtake = overtake
        self._stall_s = min(_STALL_S, timeout_s / 3)
        self._running: dict[Future[Result], Try] = {}

    def run(self) -> Result:
        """Start a try unless one is under way. Return or raise when one ends, or all have stalled."""
        if all(each.is_stalled and not future.done() for future, each in self._running.items()):
            new = Try(self.deadline)
            self._running[in_background(self._operation, new)] = new
        while not (ended := wait(self._running, min(1.0, self._stall_s), FIRST_COMPLETED).done):
            self._raise_if_stalled()
        first = min(ended, key=lambda future: future.exception() is not None)
        del self._running[first]
        return first.result()

    def _raise_if_stalled(self) -> None:
        tries = self._running.values()
        silent_s = min(each.silent_s for each in tries)
        graces = [grace_s for each in tries if (grace_s := each.grace_s) is not None]
        is_overdue = self.deadline.left_s + max(graces, default=0) <= 0 and silent_s >= 1
        if is_overdue or (self._overtake and not graces and silent_s >= self._stall_s):
            self._stall_s *= 2  # The store may only be very slow.
            for each in tries:
                each.is_stalled = True
            raise TimeoutError(f"no answer for {silent_s:.0f} s")


def retry(
    operation: Callable[[Try], Result], what: str, timeout_s: float, setting: str, overtake: bool = True
) -> Result:
    """Run an operation until it succeeds, or raise ``StorageError`` after ``timeout_s`` without progress.

    A call into a file system cannot be interrupted, so a stalled try runs on.

    Args:
        setting: The name under which the user knows ``timeout_s``.
        overtake: Whether to start another try beside a stalled one.
    """
    race = _Race(operation, timeout_s, overtake)
    deadline = race.deadline
    backoff = tenacity.wait_exponential(multiplier=0.1, max=_LONGEST_BACKOFF_S)
    jitter = random.SystemRandom()  # The global generator is the training loop's, and must not move.
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=lambda _: deadline.left_s <= 0,
        wait=lambda state: max(0.0, min(backoff(state) + jitter.uniform(0, 0.1), deadline.left_s)),
        before_sleep=lambda state: _warn(what, state, deadline.left_s),
    )
    try:
        return retrying(race.run)
    except tenacity.RetryError as failure:
        cause = failure.last_attempt.exception()
        assert cause is not None
        raise StorageError(
            f"Could not {secrets.redact(what)} within {setting}={timeout_s:g} ({secrets.explain(cause)}). "
            f"Repair the store, or raise {setting}."
        ) from secrets.as_cause(cause)
    finally:
        deadline.is_over = True


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, ResilienceError | AbsentError)


def _warn(what: str, state: tenacity.RetryCallState, left_s: float) -> None:
    global _last_warning
    cause = state.outcome.exception() if state.outcome else None
    if cause is not None and time.monotonic() - _last_warning >= _WARNING_INTERVAL_S:
        _last_warning = time.monotonic()
        logger.warning(
            "Could not %s (%s). Retrying for up to %.0f s more.", secrets.redact(what), secrets.explain(cause), left_s
        )
