"""What torch knows of this process's collectives. All of it may be read while another thread is blocked in one."""

import contextlib
import pickle
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_TRANSFERS = {"send": "dst", "recv": "src"}
_WAITING_MODULES = ("torch.distributed", "torch.nn.parallel")
_UNKNOWN = sys.maxsize


@dataclass(frozen=True)
class Launch:
    """One collective in the flight recorder."""

    backend: str
    group: str
    title: str
    number: int
    operation: str
    finished: bool
    thread: int
    timeout_s: float
    record: dict[str, Any] = field(compare=False)


def frame_of(thread_id: int) -> types.FrameType | None:
    return sys._current_frames().get(thread_id)


def entered() -> dict[str, int]:
    """Return at most how many collectives this rank has entered, for each backend of each group."""
    counts = {}
    for group, name in c10d._world.pg_names.copy().items():
        config = c10d._world.pg_backend_config.get(group, "")
        for device, _, backend in (part.partition(":") for part in config.split(",")):
            if backend in _DUMPS and f"{backend} {name}" not in counts:
                counts[f"{backend} {name}"] = _UNKNOWN
                with contextlib.suppress(RuntimeError, AttributeError):
                    counter: Any = (
                        group
                        if "gloo" not in config or "nccl" not in config
                        else group._get_backend(torch.device(device))
                    )
                    counts[f"{backend} {name}"] = counter._get_sequence_number_for_group()
    return counts


def members_of(key: str) -> Sequence[int]:
    """As a range where possible, so that a reading does not grow with the number of ranks."""
    (group,) = (group for group, name in c10d._world.pg_names.copy().items() if name == key.partition(" ")[2])
    ranks = sorted(dist.get_process_group_ranks(group))
    evenly = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if len(ranks) > 1 else 1)
    return evenly if list(evenly) == ranks else ranks


def unfinished() -> dict[str, Any]:
    """Return the status of each backend that has operations under way. This is cheap."""
    found = {}
    for backend in _DUMPS:
        status = _dump(backend, with_entries=False).get("pg_status", {})
        if any(int(row["last_enqueued_collective"]) > int(row["last_completed_collective"]) for row in status.values()):
            found[backend] = status
    return found


def launches() -> list[Launch]:
    """Return the recorded collectives, oldest first. An entry's ``state`` is not kept up to date; ``retired`` is."""
    found = []
    for backend in _DUMPS:
        for entry in _dump(backend, with_entries=True).get("entries", []):
            (name, purpose), (prefix, _, operation) = entry["process_group"], entry["profiling_name"].partition(":")
            if prefix == backend and not entry["is_p2p"]:
                title = "the default group" if purpose == "default_pg" else f"group {name}"
                details = (entry["retired"], int(entry.get("thread_id") or 0), entry["timeout_ms"] / 1000, entry)
                found.append(
                    Launch(backend, f"{backend} {name}", title, entry["collective_seq_id"], operation, *details)
                )
    return sorted(found, key=lambda launch: launch.record["time_created_ns"])


def _dump(backend: str, with_entries: bool) -> dict[str, Any]:
    dump = getattr(torch._C._distributed_c10d, _DUMPS[backend], None)
    # Without stack traces: the first dump with them takes seconds.
    return dict(pickle.loads(dump(with_entries, False, False))) if dump else {}


def transfer_in(frame: types.FrameType) -> tuple[str, int | None] | None:
    """Return the operation and the peer, if this is a blocking send or receive."""
    name = frame.f_code.co_name
    if frame.f_globals is not vars(c10d) or name not in _TRANSFERS:
        return None
    variables = frame.f_locals
    peer, in_group = variables.get(_TRANSFERS[name]), variables.get(f"group_{_TRANSFERS[name]}")
    if peer is None and in_group is not None:
        peer = dist.get_global_rank(variables.get("group") or dist.group.WORLD, in_group)  # type: ignore[arg-type]
    return name, peer


def is_in_a_collective_call(frame: types.FrameType) -> bool:
    """Is this one of torch's blocking collectives, which waits for the operation that it has just launched?"""
    return frame.f_globals is vars(c10d) and "async_op" in frame.f_code.co_varnames[: frame.f_code.co_argcount]


def may_wait_for_collectives(frames: Sequence[types.FrameType]) -> bool:
    """Is the thread in native code of torch that waits for collectives launched earlier, such as DDP's backward?"""
    modules = [str(frame.f_globals.get("__name__")) for frame in frames[:3]]
    if frames[0].f_code.co_name == "_engine_run_backward":
        return True
    if modules[0].startswith(("torch.distributed.checkpoint", "torch.distributed.rendezvous")) or frames[
        0
    ].f_globals is vars(c10d):
        return False
    return modules[0].startswith(_WAITING_MODULES) or (
        modules[0] == "torch._ops" and any(name.startswith(_WAITING_MODULES) for name in modules)
    )
