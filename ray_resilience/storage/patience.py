"""Retry an operation on a store that fails or hangs, until a deadline."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from ray_resilience.errors import ResilienceError, StorageError, explain
from ray_resilience.log import logger
from ray_resilience.threads import finishes, in_background

Result = TypeVar("Result")
Progress = Callable[[int], None]
"""An operation calls this with the number of bytes that it has moved so far."""

_STALL_S = 60.0
_CATCH_UP_TRIES = 3
_LONGEST_BACKOFF_S = 10.0
_WARNING_INTERVAL_S = 60.0
_last_warning = -_WARNING_INTERVAL_S


class AbsentError(FileNotFoundError):
    """The store answered, and the file is not there. Retrying will not bring it back."""


class _Effort:
    """All tries at one operation. Progress moves the deadline, unless try after try fails at the same place."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._stall_s = min(_STALL_S, timeout_s / 3)
        self._furthest = self._fruitless_tries = 0
        self._has_moved = False
        self._advanced_at = self._moved_at = time.monotonic()

    @property
    def left_s(self) -> float:
        return self._advanced_at + self._timeout_s - time.monotonic()

    def _progress(self, done: int) -> None:
        self._moved_at = time.monotonic()
        self._fruitless_tries += not self._has_moved
        self._has_moved = True
        if done > self._furthest:
            self._furthest, self._fruitless_tries = done, 0
        if self._fruitless_tries <= _CATCH_UP_TRIES:
            self._advanced_at = self._moved_at

    def try_once(self, operation: Callable[[Progress], Result], abandon_stalls: bool) -> Result:
        self._moved_at, self._has_moved = time.monotonic(), False
        future = in_background(operation, self._progress)
        while not finishes(future, min(1.0, self._stall_s)):
            silent_s = time.monotonic() - self._moved_at
            overdue = self.left_s <= 0 and silent_s >= 1
            if overdue or (abandon_stalls and silent_s >= self._stall_s):
                self._stall_s *= 2  # The store may only be very slow.
                raise TimeoutError(f"no answer for {silent_s:.0f} s")
        return future.result()


def persist(
    operation: Callable[[Progress], Result], what: str, timeout_s: float, abandon_stalls: bool = True
) -> Result:
    """Run an operation until it succeeds, or raise ``StorageError`` after ``timeout_s`` without progress.

    A call into a file system cannot be interrupted. A stalled try is left to run on beside the next one, unless
    ``abandon_stalls`` is off because its waking later would do harm.
    """
    effort = _Effort(timeout_s)
    backoff = tenacity.wait_exponential(multiplier=0.1, max=_LONGEST_BACKOFF_S)
    jitter = random.SystemRandom()  # The global generator is the training loop's, and must not move.
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_not_exception_type((ResilienceError, AbsentError)),
        stop=lambda _: effort.left_s <= 0,
        wait=lambda state: max(0.0, min(backoff(state) + jitter.uniform(0, 0.1), effort.left_s)),
        before_sleep=lambda state: _warn(what, state, effort.left_s),
    )
    try:
        return retrying(effort.try_once, operation, abandon_stalls)
    except tenacity.RetryError as failure:
        cause = failure.last_attempt.exception()
        assert cause is not None
        raise StorageError(
            f"Could not {what} within storage_timeout_s={timeout_s:g} ({explain(cause)}). "
            "Repair the store, or raise storage_timeout_s."
        ) from cause


def _warn(what: str, state: tenacity.RetryCallState, left_s: float) -> None:
    global _last_warning
    cause = state.outcome.exception() if state.outcome else None
    if cause is not None and time.monotonic() - _last_warning >= _WARNING_INTERVAL_S:
        _last_warning = time.monotonic()
        logger.warning("Could not %s (%s). Retrying for up to %.0f s more.", what, explain(cause), left_s)
