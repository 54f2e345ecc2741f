"""One rank of a check: ``python -m tests.gpu.rank PROGRAM DEVICE FOLDER``, with torch's variables set.

As in a Ray worker, the program runs on a thread of its own, and the main thread, which sets no device, takes statuses.
"""

import os
import pickle
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ray_resilience.hangs.worker import sampler
from ray_resilience.threads import finishes, in_background
from ray_resilience.timeouts import nccl
from tests.gpu import programs

_POLL_S = 0.5


class Rank:
    def __init__(self, device, folder):
        self.number, self.size, self.folder = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), folder
        self.on_gpu = device == "cuda"
        self.device = torch.device("cuda", self.number) if self.on_gpu else torch.device("cpu")
        self.backend = "nccl" if self.on_gpu else "gloo"
        self.sampler = None

    def join(self):
        """Make the default group, and get its slow first collective over with."""
        if self.on_gpu:
            torch.cuda.set_device(self.device)
        dist.init_process_group(self.backend)
        self.all_reduce().item()

    def group(self, timeout_s=600):
        group = dist.new_group(timeout=timedelta(seconds=timeout_s))
        self.all_reduce(group).item()
        return group

    def ones(self, size=1):
        return torch.ones(size, device=self.device)

    def all_reduce(self, group=None):
        dist.all_reduce(value := self.ones(), group=group)
        return value

    def watch(self):
        """From here on, sample this thread."""
        self.sampler = sampler.Sampler()


def _run(program, rank):
    program(rank)
    if rank.sampler is not None:
        rank.sampler.has_returned = True


def main(name, device, folder):
    rank = Rank(device, Path(folder))
    nccl.apply(nccl.checked({name: value for name, value in os.environ.items() if name.startswith(nccl.PREFIXES)}))
    sampler.prepare_this_process()
    running, parent = in_background(_run, getattr(programs, name), rank), os.getppid()
    while os.getppid() == parent:
        if finishes(running, _POLL_S):
            running.result()
            (rank.folder / f"done-{rank.number}").touch()
            time.sleep(_POLL_S)
        if rank.sampler is not None:
            (new := rank.folder / f"new-{rank.number}").write_bytes(pickle.dumps(rank.sampler.read()))
            new.replace(rank.folder / f"status-{rank.number}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(1)  # An orderly exit would wait for the other ranks.
