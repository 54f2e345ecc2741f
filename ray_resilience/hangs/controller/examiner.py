"""Finds out why ranks are silent, in the background: their nodes may be slow to answer too."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

from ray_resilience.hangs import stacks
from ray_resilience.hangs.reading import Frame, Reading
from ray_resilience.threads import in_background

Look = tuple[str, list[Frame]]
"""Why a rank is silent, and its stack. Either is empty if it could not be had."""

# Each look starts a process on the rank's node, and a message has room for few places.
_MOST_RANKS = 4
_MOST_LOOKS = 3


class Examiner:
    """Use it from one thread."""

    def __init__(self, look_at: Callable[[int], Look]) -> None:
        self._look_at = look_at
        self._looks: dict[int, list[Future[Look]]] = {}

    def explain(self, readings: Sequence[Reading], suspects: Sequence[int], within_s: float = 0) -> list[Reading]:
        """Return the readings with what is known of the frozen ``suspects``. Call it for every set of readings."""
        self._looks = {rank: looks for rank, looks in self._looks.items() if readings[rank].is_frozen}
        frozen = [rank for rank in suspects if readings[rank].is_frozen][:_MOST_RANKS]
        for rank in frozen:
            looks = self._looks.setdefault(rank, [])
            if len(looks) < _MOST_LOOKS and all(look.done() and _result(look) is None for look in looks):
                looks.append(in_background(self._look_at, rank))
        wait([self._looks[rank][-1] for rank in frozen], timeout=within_s)
        explained = list(readings)
        for rank in frozen:
            if found := _result(self._looks[rank][-1]):
                explained[rank] = _with(readings[rank], *found)
        return explained


def _result(look: Future[Look]) -> Look | None:
    return look.result() if look.done() and look.exception() is None and look.result()[0] else None


def _with(reading: Reading, condition: str, stack: list[Frame]) -> Reading:
    if not stack:
        return dataclasses.replace(reading, condition=condition)
    return dataclasses.replace(
        reading, condition=condition, stack=stack, place=stacks.users_frame(stack), stack_is_current=True
    )
