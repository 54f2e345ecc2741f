"""Counts a rank's calls, and learns from the controller at which one a notice takes effect."""

import enum
import threading

from ray_resilience import attempt
from ray_resilience.errors import AgreementError

VACATE = "leaving a node that is being drained"
ANSWER_S = 10.0


class Urgency(enum.IntEnum):
    NONE = 0
    ANNOUNCED = 1
    IMMINENT = 2


class Notices:
    """One worker's count of calls.

    Attributes:
        from_call: The first call at which each level holds.
    """

    def __init__(self, worker: attempt.WorkerAttempt) -> None:
        self.from_call: dict[Urgency, int] = {}
        self._timeout_s = worker.settings.timeout_s + 2 * ANSWER_S
        self._changed = threading.Condition()
        self._calls = 0
        self._is_paused = False
        worker.on_close(lambda: self.resume({}))

    def urgency(self) -> Urgency:
        """From the training thread, equally often on all ranks."""
        with self._changed:
            if self._is_paused and not self._changed.wait_for(lambda: not self._is_paused, self._timeout_s):
                raise AgreementError("The controller announced a preemption and then fell silent.")
            self._calls += 1
            return max((level for level, call in self.from_call.items() if self._calls >= call), default=Urgency.NONE)

    def pause(self) -> int:
        with self._changed:
            self._is_paused = True
            return self._calls

    def resume(self, from_call: dict[Urgency, int]) -> None:
        with self._changed:
            self.from_call.update(from_call)
            self._is_paused = False
            self._changed.notify_all()


def pause() -> int:
    """Called by the controller. Return the count, and hold the next call until ``resume``."""
    return attempt.current().get(Notices).pause()


def resume(from_call: dict[Urgency, int]) -> None:
    """Called by the controller."""
    if (worker := attempt.current_or_none()) is not None:
        worker.get(Notices).resume(from_call)
