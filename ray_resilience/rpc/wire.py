"""What travels, and the functions that receive it at either end."""

import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

from ray_resilience import attempt
from ray_resilience.errors import ResilienceError, WorkerLostError, explain
from ray_resilience.threads import finishes, in_background

GATHER = "gather"
COLLECT = "collect"
RETURNED = "returned"
# A job holds the worker's main thread, which also answers Ray's health check, for no longer than this.
_QUICK_JOB_S = 0.02


@dataclass(frozen=True)
class Message:
    """From a worker to the controller."""

    attempt: int
    rank: int
    kind: Literal["notify", "request", "collective"]
    topic: str
    ticket: tuple[str, int]
    payload: Any


@dataclass(frozen=True)
class Outcome:
    """A value, or the error that took its place."""

    value: Any = None
    error: Exception | None = None

    @classmethod
    def of(cls, function: Callable[..., Any], *args: Any) -> "Outcome":
        try:
            return cls(value=function(*args))
        except Exception as error:
            return cls(error=_portable(error))

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class OneEach(list[Any]):
    """An answer to ``collective`` of which each rank gets only its own item."""


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return ResilienceError(explain(error))
    return error


receivers: dict[int, Callable[[Message], None]] = {}
"""In the controller: the live attempt's receiver. Late messages of earlier attempts find none."""


def receive_message(_controller: object, message: Message) -> None:
    if receiver := receivers.get(message.attempt):
        receiver(message)


class Inbox:
    """In a worker: the requests that await their reply, and the jobs that the controller has started."""

    def __init__(self, worker: attempt.WorkerAttempt) -> None:
        self.jobs: dict[int, Future[Outcome]] = {}
        self._worker = worker
        self._replies: dict[tuple[str, int], Future[Outcome]] = {}
        self._lock = threading.Lock()
        worker.on_close(self._fail_all)

    def expect(self, ticket: tuple[str, int]) -> Future[Outcome]:
        with self._lock:
            if self._worker.is_closed:
                raise self._ended(ticket)
            reply = self._replies[ticket] = Future()
        return reply

    def deliver(self, ticket: tuple[str, int], outcome: Outcome) -> None:
        with self._lock:
            if (reply := self._replies.pop(ticket, None)) is not None:
                reply.set_result(outcome)

    def _fail_all(self) -> None:
        with self._lock:
            tickets = list(self._replies)
        for ticket in tickets:
            self.deliver(ticket, Outcome(error=self._ended(ticket)))

    def _ended(self, ticket: tuple[str, int]) -> WorkerLostError:
        worker = self._worker
        return WorkerLostError(f"Attempt {worker.number} has ended, so {worker.who} gets no answer to {ticket[0]}.")


def receive_reply(ticket: tuple[str, int], outcome: Outcome) -> None:
    if (worker := attempt.current_or_none()) is not None:
        worker.get(Inbox).deliver(ticket, outcome)


def start_job(number: int, function: Callable[..., Any], args: tuple[Any, ...]) -> Outcome | None:
    jobs = _jobs()
    jobs[number] = in_background(Outcome.of, function, *args)
    return poll_job(number)


def poll_job(number: int) -> Outcome | None:
    jobs = _jobs()
    return jobs.pop(number).result() if finishes(jobs[number], _QUICK_JOB_S) else None


def _jobs() -> dict[int, Future[Outcome]]:
    if (worker := attempt.current_or_none()) is None:
        raise WorkerLostError("The worker was shut down.")
    return worker.get(Inbox).jobs
