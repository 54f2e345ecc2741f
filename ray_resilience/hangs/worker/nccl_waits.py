"""Decides which NCCL operations hold a rank up. Pure.

Most are pending in the flight recorder. But a launch itself blocks while NCCL connects the ranks, which has no timeout,
and then there is no entry yet, or one that reads as completed because its event has not been recorded.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ray_resilience._compat.torch.collectives import NcclCall, NcclGroup
from ray_resilience._compat.torch.flight_recorder import Launch, Recording, Transfer
from ray_resilience.hangs.status import Wait

# Some ranks' part in these can end before the others have entered them.
_ONE_WAY = ("broadcast", "reduce", "gather", "scatter")


@dataclass(frozen=True)
class Rank:
    """What is known of a rank whose training thread stands still.

    Attributes:
        entered: torch's counters of collectives.
        transfers: The count of each route, if all are known.
        call: The launch that the thread is in, if ``torch.distributed`` makes it from Python.
        making: The group that the thread is making.
        captured_until_ns: Entries from before may be in a CUDA graph, and then never run or end.
        in_graphs: The groups whose counters have counted a capture, which leaves no entry.
    """

    groups: Mapping[str, NcclGroup]
    entered: Mapping[str, int]
    recording: Recording
    transfers: Mapping[str, int] | None
    call: NcclCall | None
    making: NcclGroup | None
    is_launching_a_batch: bool
    is_in_torch: bool
    captured_until_ns: int
    in_graphs: Collection[str]
    is_recorded: bool
    is_blocking_wait: bool
    torch_ends_waits: bool


def waits_of(rank: Rank) -> list[Wait]:
    """Return at most one for each group's collectives, and one for each route."""
    by_group: dict[str, list[Launch]] = defaultdict(list)
    for launch in rank.recording.launches:
        by_group[launch.group].append(launch)
    newest_pending = next((launch for launch in reversed(rank.recording.launches) if not launch.finished), None)
    waits: dict[str, Wait] = {}
    for key, group in rank.groups.items():
        launches = _of_this_group(group, by_group[key])
        for wait in _recorded(rank, key, launches, newest_pending):
            # The oldest holds up the rest. If it is only presumed, the newest is the likeliest to be under way.
            if wait.group not in waits or waits[wait.group].presumed:
                waits[wait.group] = wait
        if _is_in_first_collective(rank, key, launches):
            waits[key] = _launching(key, 1, group, f"the first collective of {group.title}")
    if rank.call is not None and rank.call.group in rank.groups:
        wait = _of_call(rank, rank.call)
        if (known := waits.get(wait.group)) is not None and not known.presumed:
            wait = known
        waits[wait.group] = replace(wait, timeout_s=max(wait.timeout_s or 0, rank.call.timeout_s) or None)
    if (making := rank.making) is not None:
        waits[making.title] = _launching(making.title, 0, making, f"the making of {making.title}")
    return list(waits.values())


def _of_this_group(group: NcclGroup, launches: Sequence[Launch]) -> list[Launch]:
    """Leave out a destroyed group of the same name."""
    group_id = launches[-1].group_id if group.group_id is None and launches else group.group_id
    return [launch for launch in launches if launch.group_id == group_id]


def _recorded(rank: Rank, key: str, launches: Sequence[Launch], newest_pending: Launch | None) -> Iterator[Wait]:
    if not launches:
        return
    group, by_hook = rank.groups[key], rank.recording.by_hook
    # The hook also numbers the calls that the backend refuses.
    surplus = max(0, launches[-1].number - rank.entered.get(key, 0))
    # A group's collectives end in order.
    last_finished = max((each.number for each in launches if each.finished and not each.transfers), default=0)
    for launch, following in zip(launches, [*launches[1:], None], strict=True):
        if launch.created_ns <= rank.captured_until_ns:
            continue
        is_launching = _is_being_launched(rank, launch)
        is_unobserved = by_hook and bool(launch.transfers) and launch.finished and not launch.was_seen_to_finish
        is_over = launch.finished or (not launch.transfers and launch.number < last_finished)
        # A batch of both kinds raises both counters, and its first parts get no closing entry of their own.
        is_over |= following is not None and following.finished and following.operation == "coalesced" and not by_hook
        if is_over and not is_launching and not is_unobserved:
            continue
        # Under blocking wait the hook hears only of operations that are awaited. ProcessGroupNCCL reuses the event of
        # one that has ended, so old entries read like the newest.
        is_unsure = rank.is_blocking_wait and not is_launching and (by_hook or launch is not newest_pending)
        common = Wait(
            key,
            launch.number - surplus,
            group.ranks,
            f"{launch.operation} (operation {launch.number - surplus} of {launch.title})",
            certain=False,
            timeout_s=launch.timeout_s,
            on_gpu=True,
            # The hook writes its entry before the launch, so torch's timer may not have the operation yet.
            unbounded=is_launching or (by_hook and rank.is_in_torch) or not rank.torch_ends_waits,
            presumed=is_unsure or is_unobserved,
        )
        for transfer in launch.transfers:
            # A small send ends as soon as it is in the peer's buffer.
            if transfer.source != transfer.destination and not (common.presumed and transfer.operation == "send"):
                yield _of_transfer(rank, common, key, transfer)
        is_one_way = launch.operation.removesuffix("_oop").strip("_") in _ONE_WAY
        if not launch.transfers and launch.number > surplus and not (common.presumed and is_one_way):
            yield common


def _is_being_launched(rank: Rank, launch: Launch) -> bool:
    """torch's watchdog thread would have retired it by now if it had really ended."""
    if rank.recording.by_hook or launch is not rank.recording.launches[-1] or launch.is_retired or not launch.finished:
        return False
    if rank.is_blocking_wait:  # There is no such thread. Only a batch's launch is not found by its call.
        return rank.is_launching_a_batch and launch.operation == "coalesced"
    return rank.is_in_torch


def _is_in_first_collective(rank: Rank, key: str, launches: Sequence[Launch]) -> bool:
    """The counter is raised before the communicator is made, and the entry is written after."""
    group_id = rank.groups[key].group_id
    if rank.entered.get(key) != 1 or key in rank.in_graphs or group_id is None:
        return False
    if not rank.is_recorded or not rank.is_in_torch:
        return False
    return str(group_id) not in rank.recording.status or (bool(launches) and launches[-1].number == 0)


def _of_call(rank: Rank, call: NcclCall) -> Wait:
    group, number = rank.groups[call.group], rank.entered.get(call.group, 0)
    wait = _launching(call.group, number, group, f"{call.operation} (operation {number} of {group.title})")
    if call.transfer is None:
        return wait
    # It is not known whether it has its entry yet, so this is the lowest ordinal that it can have.
    ordinal = max(1, (rank.transfers or {}).get(call.transfer.route(call.group), 0))
    return _of_transfer(rank, wait, call.group, call.transfer._replace(ordinal=ordinal))


def _launching(key: str, number: int, group: NcclGroup, operation: str) -> Wait:
    return Wait(
        key, number, group.ranks, operation, False, group.timeout_s, on_gpu=True, unbounded=True, recorded=False
    )


def _of_transfer(rank: Rank, wait: Wait, key: str, transfer: Transfer) -> Wait:
    group, route = rank.groups[key], transfer.route(key)
    peer = group.ranks[transfer.peer]
    return replace(
        wait,
        group=f"{transfer.operation} {route}",
        number=None,
        members=[peer],
        operation=f"{transfer.operation} with rank {peer} in {group.title}",
        route=route,
        ordinal=None if rank.transfers is None else transfer.ordinal,
    )
