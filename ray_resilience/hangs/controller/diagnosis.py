"""Decides from all ranks' statuses who waits for whom. Pure, and linear in the number of ranks."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ray_resilience.hangs.status import RankStatus, Wait

PROOF_S = 6.0
PROOF_POLLS = 3

_Key = tuple[str, int | None]


@dataclass(frozen=True)
class Diagnosis:
    """Who holds up whom.

    Attributes:
        kind: "returned" and "cycle" are deadlocks if ``proved``. With "slow" a culprit is still at work. With
            "unfinished" all have entered the operation, and it does not end.
        culprits: The ranks that are waited for. In a cycle they wait too.
        waiters: The other ranks that wait.
    """

    kind: Literal["returned", "cycle", "slow", "unfinished"]
    proved: bool
    culprits: tuple[int, ...]
    waiters: tuple[int, ...]
    waited_s: float


@dataclass(frozen=True)
class Finding:
    """A diagnosis with the statuses behind it. ``at`` is on the monotonic clock."""

    diagnosis: Diagnosis
    statuses: list[RankStatus]
    at: float


def diagnose(statuses: Sequence[RankStatus]) -> Diagnosis | None:
    """Return None if no rank is known to wait for another. Pass the statuses through ``match_nccl_waits`` first."""
    absent, waits = _who_is_absent(statuses)
    waiting = {rank for rank, keys in waits.items() if any(keys)}
    silent = {rank for rank, status in enumerate(statuses) if status.is_frozen}
    if not waiting:
        return _with_nobody_absent(statuses, silent)
    steady = {
        rank for rank in waiting if statuses[rank].still_s >= PROOF_S and statuses[rank].still_polls >= PROOF_POLLS
    }
    left = {rank for rank, status in enumerate(statuses) if status.state == "returned"}
    # The counts of a rank that destroyed its groups on the way out take a few polls to be recovered.
    returned = {rank for rank in left if statuses[rank].still_polls > PROOF_POLLS}
    certain = {rank for rank in steady if all(wait.certain for wait in statuses[rank].waits)}

    # A GPU's queue also stands still behind another rank's, in an operation that everybody has launched.
    held_up = {rank for rank in waits if any(wait.on_gpu for wait in statuses[rank].waits)}

    def awaited_by(ranks: Collection[int]) -> set[int]:
        return {rank for key in {key for waiter in ranks for key in waits[waiter] if key} for rank in absent[key]}

    # An operation that a returned rank has not entered can never end, whether or not the thread is blocked on it yet.
    if gone := awaited_by(steady) & returned:
        doomed = {key for key, ranks in absent.items() if not gone.isdisjoint(ranks)}
        if any(_cannot_go_on(statuses[rank].waits, waits[rank], doomed) for rank in steady):
            return _diagnosis("returned", True, gone, waiting | held_up, statuses)
    if stuck := _deadlocked(certain, returned, waits, absent):
        if gone := awaited_by(stuck) & returned:
            return _diagnosis("returned", True, gone, waiting, statuses)
        return _diagnosis("cycle", True, _minority(awaited_by(stuck) & stuck, waits), waiting, statuses)
    awaited = awaited_by(waiting)
    if at_work := awaited - waiting - held_up or awaited - waiting:
        return _diagnosis("returned" if at_work <= left else "slow", False, at_work, waiting | held_up, statuses)
    return _diagnosis("cycle", False, _minority(awaited, waits), waiting | held_up, statuses)


def _cannot_go_on(waits: Sequence[Wait], keys: Sequence[_Key | None], doomed: Collection[_Key]) -> bool:
    """A thread may be blocked on any one of its operations, but a GPU has to get through them all."""
    # A rank may launch its half of an NCCL transfer and return. Only the counts show that it has not.
    outcomes = [
        (wait, key in doomed and (wait.route is None or wait.ordinal is not None))
        for wait, key in zip(waits, keys, strict=True)
    ]
    return all(is_doomed for _, is_doomed in outcomes) or any(is_doomed and wait.on_gpu for wait, is_doomed in outcomes)


def _with_nobody_absent(statuses: Sequence[RankStatus], silent: set[int]) -> Diagnosis | None:
    """Counts are upper bounds, so a member that is not seen in the operation may yet be the one that lacks."""
    inside: dict[str, set[int]] = defaultdict(set)
    members: dict[str, Sequence[int]] = {}
    for rank, status in enumerate(statuses):
        # Only torch's collectives have a timeout. All ranks may well be in one of our own calls for a long download.
        for wait in (wait for wait in status.waits if status.state == "running" and wait.timeout_s):
            inside[wait.group].add(rank)
            members[wait.group] = wait.members
    waiting = set().union(*inside.values())
    if elsewhere := silent | {rank for ranks in members.values() for rank in ranks if rank not in waiting}:
        at_work = {rank for rank in elsewhere if statuses[rank].state != "returned"}
        return _diagnosis("slow" if at_work else "returned", False, at_work or elsewhere, waiting, statuses)
    return _diagnosis("unfinished", False, waiting, waiting, statuses) if waiting else None


def _who_is_absent(statuses: Sequence[RankStatus]) -> tuple[dict[_Key, list[int]], dict[int, list[_Key | None]]]:
    """Return who is known not to have entered each awaited operation, and each rank's waits (None: nobody is)."""
    by_group: dict[str, list[Wait]] = defaultdict(list)
    absent: dict[_Key, list[int]] = {}
    by_number: dict[_Key, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, status in enumerate(statuses):
        for wait in status.waits if status.state == "running" else ():
            if wait.number is None:
                if wait.members:
                    absent[wait.group, None] = list(wait.members)
            else:
                by_group[wait.group].append(wait)
                if wait.timeout_s and wait.recorded:
                    by_number[wait.group, wait.number][wait.operation].append(rank)
    first_blocked: dict[str, int] = {}
    for (group, number), by_operation in by_number.items():
        # Ranks that entered different collectives as the same operation are each absent from the others'.
        for operation in by_operation if len(by_operation) > 1 else ():
            others = (ranks for other, ranks in by_operation.items() if other != operation)
            absent[f"{group} {operation}", number] = [rank for ranks in others for rank in ranks]
    for group, group_waits in by_group.items():
        counts = {rank: statuses[rank].entered.get(group, 0) for rank in group_waits[0].members}
        fewest = min(counts.values())
        # Only the first operation that somebody lacks: whoever is further on waits for the same ranks.
        if numbers := [wait.number for wait in group_waits if wait.number is not None and wait.number > fewest]:
            first_blocked[group] = number = min(numbers)
            absent[group, number] = [rank for rank, count in counts.items() if count < number]

    def key_of(wait: Wait) -> _Key | None:
        if wait.number is None:
            return (wait.group, None) if wait.members else None
        if (number := first_blocked.get(wait.group)) is not None and wait.number >= number:
            return wait.group, number
        mismatched = f"{wait.group} {wait.operation}", wait.number
        return mismatched if mismatched in absent else None

    running = ((rank, status) for rank, status in enumerate(statuses) if status.state == "running")
    return absent, {rank: [key_of(wait) for wait in status.waits] for rank, status in running if status.waits}


def _deadlocked(
    blocked: set[int], returned: set[int], waits: dict[int, list[_Key | None]], absent: dict[_Key, list[int]]
) -> set[int]:
    """Return the largest set of ranks of which every wait lacks a rank that is in the set or has returned."""
    stuck = set(blocked)
    lacks = {key: sum(rank in stuck or rank in returned for rank in ranks) for key, ranks in absent.items()}
    waiters_of, absent_from = defaultdict(list), defaultdict(list)
    for key, ranks in absent.items():
        for rank in ranks:
            absent_from[rank].append(key)
    for rank in stuck:
        for wait in waits[rank]:
            waiters_of[wait].append(rank)
    may_end = [None, *(key for key, count in lacks.items() if count == 0)]
    while may_end:
        for rank in waiters_of[may_end.pop()]:
            if rank in stuck:
                stuck.remove(rank)
                for key in absent_from[rank]:
                    lacks[key] -= 1
                    may_end += [key] if lacks[key] == 0 else []
    return stuck


def _minority(ranks: set[int], waits: dict[int, list[_Key | None]]) -> list[int]:
    """Of ranks that wait for each other, blame those in the place with the fewest; at a tie, not rank 0's."""
    places = defaultdict(list)
    for rank in sorted(ranks):
        places[tuple(waits[rank])].append(rank)
    return min(places.values(), key=lambda together: (len(together), -together[0]))


def _diagnosis(
    kind: Literal["returned", "cycle", "slow", "unfinished"],
    proved: bool,
    culprits: Collection[int],
    waiting: Collection[int],
    statuses: Sequence[RankStatus],
) -> Diagnosis:
    waited_s = max(statuses[rank].still_s for rank in waiting or culprits)
    return Diagnosis(kind, proved, tuple(sorted(culprits)), tuple(sorted(set(waiting) - set(culprits))), waited_s)


def match_nccl_waits(statuses: Sequence[RankStatus]) -> list[RankStatus]:
    """Return the statuses without the presumed waits that may be over, and with each transfer matched to its peer's.

    A transfer keeps its peer as its member unless the peer has launched its half. It keeps its ordinal only if the
    counts show that the peer has not.
    """
    pending = {
        (rank, wait.route)
        for rank, status in enumerate(statuses)
        for wait in status.waits
        if wait.route and not wait.presumed
    }
    fewest: dict[str, int] = {}

    def settle(wait: Wait) -> Wait | None:
        if wait.route is not None:
            (peer,) = wait.members
            counts = statuses[peer].transfers
            if wait.ordinal is not None and counts is not None:
                is_absent = counts.get(wait.route, 0) < wait.ordinal
                return wait if is_absent else None if wait.presumed else replace(wait, members=())
            members = () if (peer, wait.route) in pending else wait.members
            return None if wait.presumed else replace(wait, members=members, ordinal=None)
        if wait.presumed and wait.number is not None:
            if wait.group not in fewest:
                fewest[wait.group] = min(statuses[rank].entered.get(wait.group, 0) for rank in wait.members)
            return wait if wait.number > fewest[wait.group] else None
        return wait

    return [
        replace(status, waits=[settled for wait in status.waits if (settled := settle(wait))])
        if any(wait.on_gpu for wait in status.waits)
        else status
        for status in statuses
    ]
