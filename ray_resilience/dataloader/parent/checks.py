"""Warnings about a loader's settings and the node's limits."""

import contextlib
import math
import os
import resource
import shutil
import socket
from collections.abc import Sized
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from ray_resilience import attempt
from ray_resilience.dataloader.ipc.batch import SHARED_MEMORY, Shortage
from ray_resilience.log import logger, warn_once

_shortages_told: set[Shortage] = set()


def who() -> str:
    if worker := attempt.current_or_none():
        return worker.who
    process = f"rank {os.environ['RANK']}" if "RANK" in os.environ else f"process {os.getpid()}"
    return f"{process} on {socket.gethostname()}"


def warn_of_shortage(shortage: Shortage, batch_bytes: int, batches_in_flight: int) -> None:
    if shortage in _shortages_told:
        return
    _shortages_told.add(shortage)
    attempt.on_close(_shortages_told.clear)
    if shortage == "descriptors":
        logger.warning("The DataLoader of %s copies its batches through a socket. %s", who(), about_descriptors())
        return
    needed, found = batch_bytes * batches_in_flight * _ranks_on_this_node(), "does not exist"
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage(SHARED_MEMORY)
        found = f"has {usage.total >> 20} MiB, of which {usage.free >> 20} MiB are free"
    size = math.ceil(needed / 2**30) + 1
    logger.warning(
        f"{SHARED_MEMORY} {found}, and the DataLoaders on the node of {who()} need about {needed >> 20} MiB. Batches "
        f"that do not fit go through ordinary memory, and none is lost. To make room: docker run --shm-size={size}g, "
        f"or in Kubernetes mount an emptyDir with medium: Memory and sizeLimit: {size}Gi at {SHARED_MEMORY}."
    )


def about_descriptors() -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        f"The limit of {limit} open files is used up, and it needs two per worker and about 20 to spare. Look for "
        "files that are never closed, or raise the limit: ulimit -n 65536 before ray start (in Kubernetes, in the "
        "container's command), or docker run --ulimit nofile=65536."
    )


def check(loader: Any) -> None:
    if reason := why_empty(loader):
        warn_once(f"A DataLoader of {who()} will yield no batch: {reason}")
    ranks, cores = _ranks_on_this_node(), usable_cores()
    if loader.num_workers * ranks > cores:
        warn_once(
            f"{ranks} rank(s) with num_workers={loader.num_workers} make {loader.num_workers * ranks} loader workers "
            f"on a node with {cores} usable core(s). Unless they mostly wait for I/O, set num_workers={cores // ranks}."
        )


def why_empty(loader: Any) -> str | None:
    dataset = loader.dataset
    try:
        total = len(dataset) if isinstance(dataset, Sized) else None
        if isinstance(dataset, IterableDataset):
            return _why_an_iterable_is_empty(loader, total)
        batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if len(batches):
            return None
        sampler = getattr(batches, "sampler", None)
        shards = getattr(batches, "num_processes", None) or getattr(sampler, "num_replicas", 1)
        shard = (total or 0) // shards if sampler is None else len(sampler)
    except (TypeError, NotImplementedError):
        return None  # It has no length.
    if total == 0:
        return "its dataset is empty."
    share = f"its shard has {shard} of the dataset's {total} samples" if shard != total else f"it has {total} samples"
    if shard and getattr(batches, "drop_last", False):
        return f"{share}, batch_size is {batches.batch_size}, and drop_last=True drops a partial batch."
    return f"{share}. Use fewer ranks or more data."


def _why_an_iterable_is_empty(loader: Any, total: int | None) -> str | None:
    if total == 0:
        return "its dataset is empty."
    if total is not None and loader.drop_last and total < (loader.batch_size or 0):
        return f"it has {total} samples, batch_size is {loader.batch_size}, and drop_last=True drops a partial batch."
    return None


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for file in files for word in (cgroup / file).read_text().split())
            return min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
