"""Picks the cause out of an attempt's errors. When one rank fails, the others fail after it."""

from collections.abc import Callable, Iterable, Mapping

from ray_resilience._compat.ray import train as ray_train
from ray_resilience.errors import HangError, explain
from ray_resilience.restart.controller.vanished import VanishedNodeError

_LONGEST_TEXT = 8000
_CONSEQUENCES = ("Connection closed by peer", "Connection reset by peer", "remote process exited")


def explain_attempt(errors: Mapping[int, Exception], who: Callable[[Iterable[int]], str]) -> tuple[list[int], str]:
    """Return the ranks to blame, and what happened to them."""
    for kind in (HangError, VanishedNodeError):
        if diagnosed := [rank for rank, error in errors.items() if isinstance(error, kind)]:
            return diagnosed, str(errors[diagnosed[0]])
    if dead := sorted(rank for rank, error in errors.items() if ray_train.is_a_death(error)):
        return dead, f"The worker process of {who(dead)} died.\n{ray_train.cause_of_death(errors[dead[0]])}"[
            :_LONGEST_TEXT
        ]
    first = min(errors, key=lambda rank: (any(words in str(errors[rank]) for words in _CONSEQUENCES), rank))
    alike = [rank for rank, error in errors.items() if str(error) == str(errors[first])]
    return alike, f"{who(alike)} raised {explain(errors[first])}"[:_LONGEST_TEXT]
