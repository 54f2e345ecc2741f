"""The failure table: a store that is slow, damages a file, or resets a connection. One run meets them in turn."""

import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray.train
import torch
import torch.distributed as dist

from ray_resilience import Checkpointer
from release_tests import stock
from release_tests.bench import Bench
from release_tests.observations import Seen, gist, side_by_side
from release_tests.results import Check
from testbed.journal import Journal
from testbed.stores import FaultyStore

FLOATS, MEGABYTES_PER_S, SAVES, SAVE_EVERY_S = 2_000_000, 4, 30, 0.4


class Saver:
    """Step N's weights all equal N."""

    def __init__(self, plugin: bool) -> None:
        self._checkpointer = Checkpointer() if plugin else None

    def save(self, step: int) -> None:
        state = {"weights": torch.full((FLOATS,), float(step)), "step": step}
        self._checkpointer.save(step, state) if self._checkpointer else stock.save(state)

    def wait(self) -> None:
        self._checkpointer.wait() if self._checkpointer else ray.train.get_all_reported_checkpoints()

    def restore(self) -> dict[str, Any]:
        state: dict[str, Any] = {"weights": torch.zeros(FLOATS), "step": 0}
        if self._checkpointer:
            self._checkpointer.restore(state)
        else:
            state = stock.load() or state
        return {"step": state["step"], "wrong": int((state["weights"] != state["step"]).sum())}


def large_files(top: Path) -> list[Path]:
    return [
        Path(folder, name) for folder, _, names in os.walk(top) for name in names if name.endswith((".pt", "distcp"))
    ]


def flip_a_bit(path: Path) -> None:
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def outrun_the_store(journal: Journal, saver: Saver) -> None:
    disk = Path(os.environ["NODE_DISK"])
    of_the_other_side = set(large_files(disk))
    for step in range(1, SAVES + 1):
        saver.save(step)
        time.sleep(SAVE_EVERY_S)
    journal.add("on disk", count=len({path.parent for path in set(large_files(disk)) - of_the_other_side}))
    dist.barrier()
    journal.crash_once()


def damage_the_newest(journal: Journal, saver: Saver, run_folder: Path) -> None:
    for step in (SAVES + 1, SAVES + 2):
        saver.save(step)
        saver.wait()
    dist.barrier()
    if dist.get_rank() == 0:
        newest = max(run_folder.glob("checkpoint_*/"), key=lambda folder: folder.stat().st_mtime)
        flip_a_bit(max(large_files(newest), key=os.path.getsize))
        journal.first_time("damage")
    dist.barrier()
    for path in large_files(Path(os.environ["NODE_DISK"])):  # So that the stored copy is the one that counts.
        path.unlink(missing_ok=True)
    dist.barrier()
    journal.crash_once("crash after the damage")


def train(journal: Journal, plugin: bool, store: FaultyStore, run_folder: Path) -> None:
    saver = Saver(plugin)
    journal.add("restored", **saver.restore())
    if not journal.fired("crash"):
        outrun_the_store(journal, saver)
    elif not journal.fired("damage"):
        damage_the_newest(journal, saver, run_folder)
    else:
        if dist.get_rank() == 0:
            store.arm("reset", r"\.(pt|distcp)$")
        dist.barrier()
        saver.save(SAVES + 3)
        saver.wait()
        return
    time.sleep(600)


def scenario(bench: Bench, plugin: bool) -> dict[str, Seen]:
    bench.cluster.reset(nodes=2)
    job = bench.job(MEGABYTES_PER_S)
    journal, store = job.journal, job.store
    assert store is not None
    try:
        function = functools.partial(train, journal, plugin, store, job.run_folder)
        job.fit(function, max_failures=2, **stock.config_for(plugin))
        reset = Seen(True, "Retries, and finishes")
    except ray.train.WorkerGroupError as error:
        reset = Seen(False, f"The attempt fails: {gist(next(iter(error.worker_failures.values())))}")
    assert journal.fired("crash after the damage") and store.events("reset"), reset
    most, (_, after_crash, after_damage) = max(journal.values("on disk", "count")), journal.entries("restored")[::2]
    weights = f"{after_damage['wrong']} wrong weight" if after_damage["wrong"] else "the right weights"
    return {
        f"{SAVES} saves outrun the store": Seen(most <= 5, f"{most} lie on the local disk"),
        f"A crash after save {SAVES}, before its upload": Seen(
            after_crash["step"] == SAVES, f"Resumes at save {after_crash['step']}"
        ),
        f"A bit flips in stored save {SAVES + 2}": Seen(
            not after_damage["wrong"], f"Resumes at save {after_damage['step']} with {weights}"
        ),
        "One connection reset during an upload": reset,
    }


def run(bench: Bench) -> Iterator[Check]:
    return side_by_side(functools.partial(scenario, bench))
