"""NCCL without a GPU: ranks whose counters and flight recorders behave as torch's do, under the real watchdog.

``ProcessGroupNCCL`` (up to torch 2.13) and the hook of torch 2.16 are both modelled. Each GPU has one queue. A
collective ends when it heads every member's, a send as soon as it heads its own, and a receive after its send.
"""

import contextlib
import pickle
import sys
import time
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from torch.distributed import distributed_c10d as c10d

from ray_resilience._compat.torch import collectives as torch_collectives, cuda_queries
from ray_resilience.errors import WorkerLostError, name_ranks
from ray_resilience.hangs.controller import stalls, watchdog
from ray_resilience.hangs.worker import sampler
from ray_resilience.settings import Settings

TIMEOUT_S = 100
_UNUSED = {"last_enqueued_collective": -1, "last_started_collective": -1, "last_completed_collective": -1}


def frame_in(module):
    return eval("__import__('sys')._getframe()", {"__name__": module})


class Blocked(BaseException):
    """Carries the frame of ``torch.distributed`` in which a thread would have stayed."""


class Group:
    """One rank's process group, and its backend."""

    def __init__(self, process, name, ranks, timeout_s):
        self.process, self.name, self.ranks = process, name, list(ranks)
        self.group_desc = "default_pg" if name == "0" else "undefined"
        self.options = SimpleNamespace(_timeout=timedelta(seconds=timeout_s))
        self.id, process.groups_made = process.groups_made, process.groups_made + 1
        self.collectives = self.transfers = self.operations = 0
        if not process.job.by_hook:
            self.uid = self.id

    def rank(self):
        return self.ranks.index(self.process.rank)

    def _get_backend(self, device):
        return self

    def _get_sequence_number_for_group(self):
        return self.collectives

    def _block(self, *args, **kwargs):
        raise Blocked(sys._getframe(1))

    allreduce = send = recv = _block

    def record(self, name, is_p2p=False, work=None):
        process = self.process
        process.status.setdefault(str(self.id), dict(_UNUSED))
        entry = {
            "record_id": len(process.entries),
            "pg_id": self.id,
            "process_group": (self.name, self.group_desc),
            "thread_id": "1",
            "collective_seq_id": self.collectives,
            "p2p_seq_id": self.transfers,
            "op_id": self.operations,
            "profiling_name": f"{'nccl2' if process.job.by_hook else 'nccl'}:{name}",
            "time_created_ns": time.time_ns(),
            "state": "scheduled",
            "retired": False,
            "timeout_ms": int(self.options._timeout.total_seconds() * 1000),
            "is_p2p": is_p2p,
        }
        process.entries.append((entry, work))
        return entry

    def enqueue(self, work):
        self.process.queue.append(work)
        self.process.newest = work
        if self.process.job.by_hook or not self.process.job.is_blocking:
            self.process.status[str(self.id)]["last_enqueued_collective"] = work.number

    def collective(self, name="all_reduce", parts=0):
        """With ``parts``, as an all_gather of unequal tensors: a batch of broadcasts."""
        self.collectives += 1
        work = SimpleNamespace(group=self, number=self.collectives, transfers=(), done=False)
        for _ in range(0 if self.process.job.by_hook else parts):
            self.operations += 1
            self.record("_broadcast_oop")
        self.operations += not parts
        self.record("ALLGATHER_coalesced" if parts else name, work=work)
        self.enqueue(work)

    def transfer(self, *steps, batch=False):
        """Each step is ("send" or "recv", the peer's rank in the world)."""
        by_hook = self.process.job.by_hook
        self.transfers += not by_hook
        work = SimpleNamespace(group=self, number=self.transfers, transfers=list(steps), done=False)
        for kind, peer in steps:
            self.operations, self.transfers = self.operations + 1, self.transfers + by_hook
            name = f"{kind} {self.rank()}{'->' if kind == 'send' else '<-'}{self.ranks.index(peer)}"
            self.record(name, True, None if batch else work)["retired"] = batch and by_hook
        if batch and not by_hook:
            self.record("coalesced", work=work)
        self.enqueue(work)


class Process:
    def __init__(self, job, rank):
        self.job, self.rank, self.host, self.ip, self.node_id, self.who = job, rank, "host", "ip", "node", "who"
        self.groups, self.groups_made, self.entries, self.status, self.queue = {}, 0, [], {}, []
        self.newest, self.frame, self.captures = None, frame_in("train"), cuda_queries.Captures()
        self.is_busy = self.is_dead = False
        self.dumps = 0
        self.sampler = sampler.Sampler()

    def __getitem__(self, name):
        return self.groups[name]

    def returns(self):
        self.sampler.has_returned = True

    def blocks_in(self, function, *args, **kwargs):
        with self.as_this_process(), pytest.raises(Blocked) as blocked:
            function(*args, **kwargs)
        (self.frame,) = blocked.value.args

    def dump(self, with_entries, with_stacks, only_active):
        dump = {"pg_status": self.status}
        if with_entries:
            self.dumps += 1
            dump["entries"] = [self._as_dumped(*pair) for pair in self.entries[-self.job.buffer_size :]]
        return pickle.dumps(dump)

    def _as_dumped(self, entry, work):
        if work is None:
            return entry
        if self.job.is_blocking:
            # Nothing retires them. The hook hears of no end, and ProcessGroupNCCL gives all entries the same event.
            return {**entry, "state": "completed"} if self.newest.done and not self.job.by_hook else entry
        return {**entry, "state": "completed", "retired": True} if work.done else entry

    @contextlib.contextmanager
    def as_this_process(self):
        def by_backend(*flags, backend="gloo"):
            return self.dump(*flags) if backend == "nccl2" else pickle.dumps({})

        by_backend.__doc__ = "backend: str" if self.job.by_hook else ""
        world = SimpleNamespace(
            default_pg=self.groups.get("0"),
            pg_names={group: name for name, group in self.groups.items()},
            pg_backend_config=dict.fromkeys(self.groups.values(), "cuda:nccl"),
            pg_group_ranks={group: {rank: at for at, rank in enumerate(group.ranks)} for group in self.groups.values()},
            pg_coalesce_state={},
        )
        bindings = torch._C._distributed_c10d
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(c10d, "_world", world)
            patch.setattr(bindings, "_dump_fr_trace", by_backend)
            patch.setattr(bindings, "_dump_nccl_trace", by_backend if self.job.by_hook else self.dump, raising=False)
            patch.setattr(cuda_queries, "captures", self.captures)
            patch.setattr(cuda_queries, "_device_with_a_context", lambda: -1)
            patch.setattr(torch_collectives, "frame_of", lambda thread: self.frame)
            yield

    def submit(self, function):
        return object()

    def result(self, answer):
        if self.is_dead:
            raise WorkerLostError("gone")
        with self.as_this_process():
            return self.sampler.read()


class Job:
    """Time passes only in ``run``."""

    def __init__(self, patch, size, by_hook=False, blocking=False, buffer_size=2000, hang_timeout_s=None, **variables):
        self.by_hook, self.is_blocking, self.buffer_size, self.now = by_hook, blocking, buffer_size, 1000.0
        clock = SimpleNamespace(monotonic=lambda: self.now, process_time=float, time=time.time, strftime=time.strftime)
        for module in (sampler, stalls, watchdog):
            patch.setattr(module, "time", clock)
        patch.setattr(watchdog.Watchdog, "_watch", lambda _: None)
        patch.setattr(watchdog.ray_actors, "ready_among", lambda answers, within_s: answers)
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1, "TORCH_NCCL_BLOCKING_WAIT": int(blocking)}
        for name, value in {"TORCH_FR_BUFFER_SIZE": buffer_size, **defaults, **variables}.items():
            patch.setenv(name, str(value))
        self.ranks = [Process(self, rank) for rank in range(size)]
        self._sent = Counter()
        self.new_group("0", range(size))
        server = SimpleNamespace(workers=self.ranks, who=name_ranks)
        store = SimpleNamespace(path=str, write=lambda path, data: None)
        self.watchdog = watchdog.Watchdog(server, self.ranks, Settings(TIMEOUT_S, 1, "/", hang_timeout_s), store)
        self.watchdog.failures({})

    def __getitem__(self, rank):
        return self.ranks[rank]

    def new_group(self, name, ranks, timeout_s=TIMEOUT_S):
        for rank in ranks:
            self[rank].groups[name] = Group(self[rank], name, ranks, timeout_s)

    def everyone(self, name="0", **options):
        for process in self.ranks:
            if name in process.groups:
                process[name].collective(**options)

    def run(self, seconds, step_s=1, each_step=lambda: None):
        """Return the rank that the watchdog fails and its error's text, or None."""
        for _ in range(seconds // step_s):
            each_step()
            while any([self._advance(process) for process in self.ranks]):  # noqa: C419
                pass
            self.now += step_s
            self.watchdog._poll()
            for rank, error in self.watchdog.failures({}).items():
                return rank, str(error)
        return None

    def _advance(self, process):
        if not process.queue or process.is_busy:
            return False
        work = process.queue[0]
        name = work.group.name
        if not work.transfers:
            members = [self[rank] for rank in work.group.ranks]
            heads = [member.queue[0] for member in members if member.queue and not member.is_busy]
            if [(head.group.name, head.number, head.transfers) for head in heads] != [(name, work.number, ())] * len(
                members
            ):
                return False
            for member in members:
                self._finish(member)
            return True
        for kind, peer in sorted(work.transfers, reverse=True):
            route = (name, process.rank, peer) if kind == "send" else (name, peer, process.rank)
            if kind == "send" or self._sent[route]:
                self._sent[route] += 1 if kind == "send" else -1
                work.transfers.remove((kind, peer))
                if not work.transfers:
                    self._finish(process)
                return True
        return False

    def _finish(self, process):
        work = process.queue.pop(0)
        work.done = True
        if not self.is_blocking:
            process.status[str(work.group.id)]["last_completed_collective"] = work.number
