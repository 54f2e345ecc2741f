"""The part of a rank's reading that is about NCCL. Imports without Ray."""

import time
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ray_resilience._compat.torch import collectives as torch_collectives, cuda_queries, flight_recorder
from ray_resilience._compat.torch.flight_recorder import Launch
from ray_resilience.hangs.reading import Wait
from ray_resilience.hangs.worker import nccl_waits

_FRESH_S = 10.0


@dataclass(frozen=True)
class NcclView:
    """``recorded`` has each group's last collective in the flight recorder, which outlives the group's counter."""

    has_moved: bool = False
    waits: Sequence[Wait] = ()
    recorded: Mapping[str, int] = field(default_factory=dict)
    transfers: Mapping[str, int] | None = None
    launches: Sequence[Launch] = ()


class NcclSensor:
    """Transfers raise no counter, so a busy pipeline stage can look still. Only the recorder shows that it moves."""

    def __init__(self) -> None:
        self._position: int | None = None
        self._status: object = None
        self._queue: object = None
        self._view, self._viewed_at = NcclView(), -_FRESH_S

    def look(self, frames: Sequence[types.FrameType], entered: Mapping[str, int], position: int) -> NcclView:
        """For a thread that seems to have stood still. ``position`` changes with its frames and its counters."""
        status, now = flight_recorder.nccl(with_entries=False).status, time.monotonic()
        is_same_place, has_moved = position == self._position, status != self._status
        self._position, self._status = position, status
        if has_moved or not is_same_place:
            self._queue, self._viewed_at = None, now - _FRESH_S
        if is_same_place and has_moved:
            return NcclView(has_moved=True)
        # An operation can end without a change of status, so a wait is never taken from an earlier look.
        if now - self._viewed_at < _FRESH_S and all(wait.presumed for wait in self._view.waits):
            return self._view
        self._view, self._viewed_at = _view(frames, entered), now
        # Under blocking wait the status never changes.
        launches, before = self._view.launches, self._queue
        self._queue = (launches[-1].created_ns, sum(launch.finished for launch in launches)) if launches else None
        return NcclView(has_moved=True) if before is not None and before != self._queue else self._view


def _view(frames: Sequence[types.FrameType], entered: Mapping[str, int]) -> NcclView:
    recording, captured_until_ns = flight_recorder.nccl(), cuda_queries.captures.ended_ns
    transfers = None if captured_until_ns else recording.transfers  # A graph's replay is not recorded.
    waits: Sequence[Wait] = ()
    if frames:
        waits = nccl_waits.waits_of(
            nccl_waits.Rank(
                groups=torch_collectives.nccl_groups(),
                entered=entered,
                recording=recording,
                transfers=transfers,
                call=torch_collectives.nccl_call_in(frames[0]),
                making=torch_collectives.nccl_group_being_made(frames),
                is_launching_a_batch=torch_collectives.is_launching_a_batch(frames[0]),
                is_in_torch=str(frames[0].f_globals.get("__name__")).startswith("torch."),
                captured_until_ns=captured_until_ns,
                in_graphs=cuda_queries.captures.groups,
                is_recorded=flight_recorder.is_on(),
                is_blocking_wait=flight_recorder.is_blocking_wait(),
                torch_ends_waits=flight_recorder.torch_ends_waits(),
            )
        )
    recorded = {launch.group: launch.number for launch in recording.launches}
    return NcclView(False, waits, recorded, transfers, recording.launches)
