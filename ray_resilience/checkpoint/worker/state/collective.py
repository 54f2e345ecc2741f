"""The steps of ``save`` and ``restore`` that all ranks take together."""

import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray_resilience import events
from ray_resilience._compat.torch import checkpoint as torch_checkpoint
from ray_resilience.checkpoint import protocol
from ray_resilience.checkpoint.format.manifest import Manifest
from ray_resilience.checkpoint.worker.session import Session
from ray_resilience.checkpoint.worker.state import loader, structure, writer
from ray_resilience.checkpoint.worker.state.entries import entries_of
from ray_resilience.checkpoint.worker.state.snapshot import Buffers, Snapshot
from ray_resilience.errors import CheckpointError
from ray_resilience.log import logger

_buffers = Buffers()


def save(session: Session, step: int, state: Any, metrics: Mapping[str, Any] | None) -> None:
    with events.timed("save") as event, session.preparing():
        session.finish_background_write()  # The buffers hold the save before until it is on the local disk.
        snapshot = _buffers.snapshot(entries_of(state))
        commit = session.begin(step, metrics)
        event.update(name=commit.name, step=int(step))
    session.write_in_background(commit, functools.partial(_write, session, snapshot))


def _write(session: Session, snapshot: Snapshot, folder: Path) -> None:
    rpc, rank = session.worker.rpc, session.worker.rank
    write_plan = rpc.collective(protocol.ASSIGN, writer.local_plan_of(snapshot))

    def write_own_part() -> list[torch_checkpoint.Placed]:
        with session.disk.explaining_a_full_disk(), session.monitor.writing(folder, only_writes=True):
            return writer.write(snapshot, write_plan, folder, rank)

    placed = rpc.collect("writing a checkpoint", write_own_part)
    if placed is not None:
        with session.monitor.writing(folder, only_writes=True):
            torch_checkpoint.write_metadata(folder, itertools.chain.from_iterable(placed))


def restore(session: Session, state: Any) -> int | None:
    worker, live, loaders = session.worker, entries_of(state), list[loader.Loader]()

    def fetch(manifest: Manifest) -> Path:
        if not any(entry.path == structure.file_of(0) for entry in manifest.files):
            raise CheckpointError(
                f"This run's newest checkpoint, {manifest.name}, was not written by Checkpointer.save(). "
                "Read its files from Checkpointer().latest()."
            )
        resized = manifest.world_size != worker.world_size
        folder = session.fetch(manifest, only=loader.index_files(worker.rank, resized))
        plan = functools.partial(loader.Loader, live, folder, worker.rank, resized)
        loaders[:] = [worker.rpc.everywhere(f"matching {manifest.name} to the state", plan)]
        session.fetch(manifest, only=loaders[0].files)
        worker.rpc.everywhere("loading the checkpoint", loaders[0].load)
        return folder

    found = session.newest_good(fetch)
    if found is None:
        return None
    if worker.rank == 0:
        for warning in loaders[0].warnings:
            logger.warning(warning)
        logger.info("Restored step %d.", found[0].step)
    return found[0].step
