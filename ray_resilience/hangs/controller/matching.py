"""Settles what a rank cannot know of its own NCCL operations, from the other ranks' readings. Pure and linear."""

from collections.abc import Sequence
from dataclasses import replace

from ray_resilience.hangs.reading import Reading, Wait


def match(readings: Sequence[Reading]) -> list[Reading]:
    """Return the readings without the presumed waits that may be over, and with each transfer matched to its peer's.

    A transfer keeps its peer as its member unless the peer has launched its half. It keeps its ordinal only if the
    counts show that the peer has not.
    """
    pending = {
        (rank, wait.route)
        for rank, reading in enumerate(readings)
        for wait in reading.waits
        if wait.route and not wait.presumed
    }
    fewest: dict[str, int] = {}

    def settle(wait: Wait) -> Wait | None:
        if wait.route is not None:
            (peer,) = wait.members
            counts = readings[peer].transfers
            if wait.ordinal is not None and counts is not None:
                is_absent = counts.get(wait.route, 0) < wait.ordinal
                return wait if is_absent else None if wait.presumed else replace(wait, members=())
            members = () if (peer, wait.route) in pending else wait.members
            return None if wait.presumed else replace(wait, members=members, ordinal=None)
        if wait.presumed and wait.number is not None:
            if wait.group not in fewest:
                fewest[wait.group] = min(readings[rank].entered.get(wait.group, 0) for rank in wait.members)
            return wait if wait.number > fewest[wait.group] else None
        return wait

    return [
        replace(reading, waits=[settled for wait in reading.waits if (settled := settle(wait))])
        if any(wait.on_gpu for wait in reading.waits)
        else reading
        for reading in readings
    ]
