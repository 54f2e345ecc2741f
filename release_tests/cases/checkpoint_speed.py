"""What a save and a restore cost, beside a plain copy, ``torch.save`` with Ray's upload, and ``dcp.async_save``."""

import functools
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow.fs
import ray.train
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ray.train.torch import get_device
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from ray_resilience import Checkpointer
from ray_resilience.checkpoint.worker import session
from release_tests import stock
from release_tests.bench import Bench
from release_tests.results import Figure
from testbed.journal import Journal

TENSORS = 128
State = dict[str, torch.Tensor]


def new_state(mebibytes: int, offset: int = 0) -> State:
    """The same on every rank, as under DDP. No two tensors are equal, since those would be stored once."""
    shape, device = ((mebibytes << 18) // TENSORS,), get_device()
    return {f"t{index}": torch.full(shape, index + offset + 0.5, device=device) for index in range(TENSORS)}


def timed(journal: Journal, kind: str, action: Callable[[], object]) -> None:
    """Journal the slowest rank's time."""
    dist.barrier()
    started = time.perf_counter()
    action()
    seconds = torch.tensor(time.perf_counter() - started, device=get_device())
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        journal.add(kind, seconds=float(seconds))


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def single_saves(journal: Journal, mebibytes: int, repeats: int) -> None:
    state, storage = new_state(mebibytes), journal.folder.with_name("storage")
    copies = [torch.zeros(tensor.shape, pin_memory=tensor.is_cuda) for tensor in state.values()]
    for _ in range(repeats * 2):
        timed(
            journal, "copy", lambda: [copy.copy_(tensor) for copy, tensor in zip(copies, state.values(), strict=True)]
        )
    copies.clear()

    def save_and_copy(folder: str) -> None:
        if dist.get_rank() == 0:
            torch.save(state, f"{folder}/state.pt")
            (storage / "stock").mkdir()
            pyarrow.fs.copy_files(folder, str(storage / "stock"), chunk_size=64 << 20)

    def save_and_wait(step: int) -> None:
        timed(journal, "blocked", lambda: checkpointer.save(step, state))
        checkpointer.wait()

    checkpointer = Checkpointer()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = memory_mib("VmRSS")
    for step in range(repeats + 1):
        timed(journal, "durable", functools.partial(save_and_wait, step))
        session.current().flush()  # As for stock, old copies are removed between the samples and not during them.
    journal.add("memory", mebibytes=memory_mib("VmHWM") - before)
    for _ in range(repeats):
        folder = stock.scratch_folder()
        timed(journal, "stock durable", functools.partial(save_and_copy, folder))
        shutil.rmtree(folder)
        if dist.get_rank() == 0:
            shutil.rmtree(storage / "stock")


def saver(kind: str, state: State) -> tuple[Callable[[int], None], Callable[[], object]]:
    """Return a way of saving, and the call that waits until its saves are in the store."""
    if kind == "plugin":
        checkpointer = Checkpointer()
        return lambda step: checkpointer.save(step, state), checkpointer.wait

    if kind == "torch.save":
        return lambda _: stock.save(state), ray.train.get_all_reported_checkpoints
    stager, group = DefaultStager(StagingOptions(False, False, False, False)), dist.new_group(backend="gloo")
    pending: list[tuple[Any, str]] = []

    def finish() -> None:
        while pending:
            future, folder = pending.pop()
            future.result()  # A reused stager would corrupt a save that is still being written.
            stock.report(folder)

    def async_save(_: int) -> None:
        finish()
        folder = stock.scratch_folder()
        writer = dcp.FileSystemWriter(folder, sync_files=False)
        pending.append(
            (dcp.async_save(dict(state), storage_writer=writer, async_stager=stager, process_group=group), folder)
        )

    def wait() -> None:
        finish()
        ray.train.get_all_reported_checkpoints()

    return async_save, wait


def whole_run(journal: Journal, kind: str, mebibytes: int, repeats: int) -> None:
    """Saves with a fixed amount of arithmetic between them, which competes with the background work."""
    state, matrix = new_state(mebibytes), torch.rand(1024, 1024)
    save, wait = saver(kind, state)

    def loop() -> None:
        for step in range(repeats + 1):
            for _ in range(mebibytes // 8):
                matrix @ matrix
            timed(journal, "blocked", functools.partial(save, step))
        wait()

    timed(journal, "wall", loop)


def crash_and_restore(journal: Journal, plugin: bool, mebibytes: int) -> None:
    if not journal.fired("crash"):
        save, wait = saver("plugin" if plugin else "torch.save", new_state(mebibytes))
        save(0)
        wait()
        dist.barrier()
        journal.crash_once()
        time.sleep(600)
    state = new_state(mebibytes, offset=1)

    def stock_restore() -> None:
        for name, tensor in stock.load().items():
            state[name].copy_(tensor)

    timed(journal, "restore", (lambda: Checkpointer().restore(state)) if plugin else stock_restore)
    assert [float(tensor[-1]) for tensor in state.values()] == [index + 0.5 for index in range(TENSORS)]


def run(bench: Bench, mebibytes: int, workers: int, repeats: int, megabytes_per_s: float) -> Iterator[Figure]:
    def fit(function: Callable[..., None], *arguments: Any, plugin: bool, slow_reads: bool = False) -> Journal:
        job = bench.job(megabytes_per_s if slow_reads else None)
        if job.store:
            job.store.throttles_writes = False
        job.fit(
            functools.partial(function, job.journal, *arguments),
            workers=workers,
            max_failures=int(slow_reads),
            run={"checkpoint_config": ray.train.CheckpointConfig(num_to_keep=1)},
            **stock.config_for(plugin, timeout_s=600),
        )
        shutil.rmtree(job.storage)
        return job.journal

    def seconds(journal: Journal, kind: str, skip: int = 0) -> list[float]:
        return journal.values(kind, "seconds")[skip:]

    bench.cluster.reset(nodes=workers)  # So that a worker restarts on a node that has had one.
    single = fit(single_saves, mebibytes, repeats, plugin=True)
    yield Figure("copy", "Blocked in a warm save", "s", seconds(single, "blocked", 1), seconds(single, "copy"), "copy_")
    stock_durable = seconds(single, "stock durable")
    yield Figure(
        "durable", "Until durable", "s", seconds(single, "durable", 1), stock_durable, "torch.save, copy_files"
    )
    yield Figure("memory", "Extra memory", "MiB", single.values("memory", "mebibytes"), [mebibytes], "the rank's state")

    runs = {
        kind: fit(whole_run, kind, mebibytes, repeats, plugin=kind == "plugin")
        for kind in ("plugin", "torch.save", "dcp.async_save")
    }
    ours = runs.pop("plugin")
    for kind, theirs in runs.items():
        name = f"{kind}, ASYNC report"
        yield Figure(
            kind,
            "Blocked per save in a busy loop",
            "s",
            seconds(ours, "blocked", 1),
            seconds(theirs, "blocked", 1),
            name,
        )
        yield Figure(
            "wall", "That loop's wall time, until durable", "s", seconds(ours, "wall"), seconds(theirs, "wall"), name
        )

    restores = [fit(crash_and_restore, plugin, mebibytes, plugin=plugin, slow_reads=True) for plugin in (True, False)]
    title = f"Restore after a crash, store at {megabytes_per_s:g} MB/s"
    yield Figure("restore", title, "s", seconds(restores[0], "restore"), seconds(restores[1], "restore"), "stock")
