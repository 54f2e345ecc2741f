"""What travels, and the functions that receive it at either end."""

import pickle
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

from ray_resilience.errors import ResilienceError, explain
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

replies: dict[tuple[str, int], Future[Outcome]] = {}
"""In a worker: the questions that await their answer."""

_jobs: dict[int, Future[Outcome]] = {}


def receive_message(_controller: object, message: Message) -> None:
    if receiver := receivers.get(message.attempt):
        receiver(message)


def receive_reply(ticket: tuple[str, int], outcome: Outcome) -> None:
    if (future := replies.pop(ticket, None)) is not None:
        future.set_result(outcome)


def start_job(number: int, function: Callable[..., Any], args: tuple[Any, ...]) -> Outcome | None:
    _jobs[number] = in_background(Outcome.of, function, *args)
    return poll_job(number)


def poll_job(number: int) -> Outcome | None:
    return _jobs.pop(number).result() if finishes(_jobs[number], _QUICK_JOB_S) else None
