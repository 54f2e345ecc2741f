"""Tells all ranks of a preemption at the same call, with no barrier until there is one to tell of.

Each rank counts its calls. On a notice, the controller has every rank report its count and pause at its next call.
It then names the call after the highest count, which no rank can have passed.
"""

import enum
import threading
import time

from ray_resilience import events
from ray_resilience.errors import AgreementError, ResilienceError, name_ranks
from ray_resilience.rpc import RpcServer
from ray_resilience.threads import in_background

VACATE = "leaving a node that is being drained"
_IMMINENT_S = 300.0
_ANSWER_S = 10.0


class Urgency(enum.IntEnum):
    NONE = 0
    ANNOUNCED = 1
    IMMINENT = 2


class _Counter:
    """In each worker."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.calls = 0
        self.paused = False
        self.from_call: dict[Urgency, int] = {}


_counter = _Counter()


def urgency(timeout_s: float) -> Urgency:
    with _counter.changed:
        if _counter.paused and not _counter.changed.wait_for(lambda: not _counter.paused, timeout_s + 2 * _ANSWER_S):
            raise AgreementError("The controller announced a preemption and then fell silent.")
        _counter.calls += 1
        return max(
            (level for level, call in _counter.from_call.items() if _counter.calls >= call), default=Urgency.NONE
        )


def _pause() -> int:
    with _counter.changed:
        _counter.paused = True
        return _counter.calls


def _resume(from_call: dict[Urgency, int]) -> None:
    with _counter.changed:
        _counter.from_call.update(from_call)
        _counter.paused = False
        _counter.changed.notify_all()


class Announcer:
    """In the controller, for one attempt.

    Attributes:
        ready_to_vacate: All ranks have saved, and wait to be restarted elsewhere.
    """

    def __init__(self, server: RpcServer) -> None:
        self.ready_to_vacate = False
        self._server = server
        self._told = Urgency.NONE
        self._is_telling = self._is_recorded = False
        server.handlers[VACATE] = lambda _: setattr(self, "ready_to_vacate", True)

    def notice(self, ranks: list[int], deadline: float | None) -> None:
        """At each poll during a drain. ``deadline`` is in seconds since 1970."""
        if not self._is_recorded:
            self._is_recorded = True
            events.note("preemption", culprits=ranks, text=f"Ray is draining the node of {name_ranks(ranks)}.")
        level = Urgency.IMMINENT if deadline is None or deadline - time.time() < _IMMINENT_S else Urgency.ANNOUNCED
        if level > self._told and not self._is_telling:
            self._is_telling = True
            in_background(self._tell, level)

    def _tell(self, level: Urgency) -> None:
        workers, from_call, deadline = self._server.workers, {}, time.monotonic() + _ANSWER_S
        answers = [worker.submit(_pause) for worker in workers]
        try:
            counts = [
                worker.result(answer, max(deadline - time.monotonic(), 0.1))
                for worker, answer in zip(workers, answers, strict=True)
            ]
            from_call, self._told = {level: max(counts) + 1}, level
        except ResilienceError:
            pass  # The next poll tries again.
        finally:
            for worker in workers:
                worker.submit(_resume, from_call)
            self._is_telling = False
