"""Takes a rank's reading from another thread of its process. Imports without Ray."""

import dis
import sys
import threading
import time
import types
from collections.abc import Callable, Mapping, Sequence

from ray_resilience._compat.torch import collectives as torch_collectives, cuda_queries, flight_recorder
from ray_resilience._compat.torch.flight_recorder import Launch
from ray_resilience.hangs import stacks
from ray_resilience.hangs.reading import Reading, Wait
from ray_resilience.hangs.worker.nccl_sensor import NcclSensor, NcclView

# Reading the flight recorder holds the GIL for a tenth of a second or more, so it waits for a real standstill.
_LOOK_CLOSER_S = 2.5
_IDLE_SHARE = 0.05
_RECORDS_KEPT = 16

Meetings = Callable[[Sequence[types.FrameType]], tuple[Mapping[str, int], Wait | None]]
"""Given the thread's frames: how often it has entered each meeting outside torch, and the one that it is in."""


def prepare_this_process() -> list[str]:
    """Before its first group is made. Return a warning for what a sensor will not see."""
    flight_recorder.turn_on()
    torch_collectives.follow_graph_captures()
    if flight_recorder.has_freed_events():
        return [
            "The hang watchdog sees few of NCCL's waits: with TORCH_NCCL_BLOCKING_WAIT on and "
            "TORCH_NCCL_CUDA_EVENT_CACHE off, reading the flight recorder could crash a worker. Unset either."
        ]
    if flight_recorder.has_hook() and not flight_recorder.torch_ends_waits():
        return [
            "With this torch the hang watchdog cannot see most waits in batch_isend_irecv, and torch may end none "
            "either. If the job uses it, unset TORCH_NCCL_BLOCKING_WAIT and set TORCH_NCCL_ASYNC_ERROR_HANDLING=1."
        ]
    return []


class Sensor:
    """Make it on the training thread."""

    def __init__(self, meetings: Meetings = lambda _: ({}, None)) -> None:
        self.thread_id = threading.get_ident()
        self.has_returned = False
        self._meetings = meetings
        self._clock = time.pthread_getcpuclockid(self.thread_id) if hasattr(time, "pthread_getcpuclockid") else None
        self._progress, self._since, self._polls = 0, time.monotonic(), 0
        self._times = (time.monotonic(), 0.0)
        self._recorded: tuple[object, list[Launch]] = (None, [])
        self._nccl = NcclSensor()

    def read(self) -> Reading:
        frames = [] if self.has_returned else list(stacks.frames_from(torch_collectives.frame_of(self.thread_id)))
        entered, (met, meeting) = torch_collectives.entered(), self._meetings(frames)
        progress = hash((*entered.items(), *met.items(), *((id(frame.f_code), frame.f_lasti) for frame in frames)))
        if progress != self._progress:
            self._progress, self._since, self._polls = progress, time.monotonic(), -1
        is_still = time.monotonic() - self._since >= _LOOK_CLOSER_S
        is_idle = bool(frames) and self._is_idle()
        on_gpu = self._nccl.look(frames, entered, progress) if is_still else NcclView()
        if on_gpu.has_moved:
            self._since, self._polls, is_still = time.monotonic(), -1, False
        self._polls += 1
        launches = self._launches(entered) if is_still and (self.has_returned or meeting or is_idle) else []
        waits: Sequence[Wait] = []
        if is_still and meeting:
            waits = [meeting]
        elif is_still and frames:
            waits = _waits(frames, launches, entered, is_idle, self.thread_id, on_gpu.waits)
        in_graphs = dict.fromkeys(cuda_queries.captures.groups, torch_collectives.UNKNOWN)
        stack = stacks.summarise(frames)
        return Reading(
            state="returned" if self.has_returned else "running",
            entered={**on_gpu.recorded, **entered, **_exact_counts(launches, entered), **in_graphs, **met},
            waits=waits,
            progress=progress,
            still_s=time.monotonic() - self._since,
            still_polls=self._polls,
            stack=stack,
            place=stacks.users_frame(stack),
            flight_recorder=[each.record for some in (launches, on_gpu.launches) for each in some[-_RECORDS_KEPT:]],
            transfers=on_gpu.transfers,
        )

    def _is_idle(self) -> bool:
        try:
            times = (
                time.monotonic(),
                time.clock_gettime(self._clock) if self._clock is not None else time.process_time(),
            )
        except OSError:  # The thread has just ended.
            return False
        (then, used_then), self._times = self._times, times
        return times[1] - used_then <= _IDLE_SHARE * (times[0] - then)

    def _launches(self, entered: Mapping[str, int]) -> list[Launch]:
        state = (dict(entered), flight_recorder.gloo(with_entries=False).status)
        if state != self._recorded[0]:
            self._recorded = state, torch_collectives.launches()
        return self._recorded[1]


def _exact_counts(launches: Sequence[Launch], entered: Mapping[str, int]) -> dict[str, int]:
    """Gloo's own counter includes sends and receives, of which ranks make different numbers."""
    return {launch.group: min(launch.number, entered.get(launch.group, launch.number)) for launch in launches}


def _waits(
    frames: Sequence[types.FrameType],
    launches: Sequence[Launch],
    entered: Mapping[str, int],
    is_idle: bool,
    thread: int,
    on_gpu: Sequence[Wait],
) -> Sequence[Wait]:
    def wait_for(launch: Launch, certain: bool) -> Wait:
        operation = f"{launch.operation} (operation {launch.number} of {launch.title})"
        members = torch_collectives.members_of(launch.group)
        return Wait(launch.group, launch.number, members, operation, certain, launch.timeout_s)

    if torch_collectives.nccl_call_in(frames[0]):
        return on_gpu
    if transfer := torch_collectives.transfer_in(frames[0]):
        operation, peer = transfer
        # The peer may have posted its half without waiting, so this proves nothing unless the peer has returned.
        return (
            []
            if peer is None
            else [Wait(f"transfer with {peer}", None, [peer], f"{operation} with rank {peer}", False)]
        )
    pending = [launch for launch in launches if not launch.finished and launch.group in entered]
    oldest = list({launch.group: launch for launch in reversed(pending)}.values())
    if not is_idle:
        return on_gpu
    if torch_collectives.is_in_a_collective_call(frames[0]):
        own = next((launch for launch in reversed(launches) if launch.thread == thread), None)
        if own is not None and own in pending:
            return [wait_for(own, certain=True)]
    elif torch_collectives.may_wait_for_collectives(frames) or _is_calling_wait(frames[0]):
        # Sends and receives are not among the launches. A rank that uses them may be waiting for one instead.
        certain = all(entered.get(group, count) == count for group, count in _exact_counts(launches, entered).items())
        return [*(wait_for(launch, certain) for launch in oldest), *on_gpu]
    return on_gpu


def _is_calling_wait(frame: types.FrameType) -> bool:
    """``handle.wait()`` is native code, so the innermost frame is its caller's. Other things have a ``wait`` too."""
    if str(frame.f_globals.get("__name__")).partition(".")[0] in {"ray", "ray_resilience", *sys.stdlib_module_names}:
        return False
    # Instructions have no positions before Python 3.11.
    spans = [range(start, end) for start, end, line in frame.f_code.co_lines() if line == frame.f_lineno]
    return any(
        instruction.argval == "wait" and any(instruction.offset in span for span in spans)
        for instruction in dis.get_instructions(frame.f_code)
    )
