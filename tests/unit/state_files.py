"""Saves and restores a state without Ray, with the ranks taking turns in one process."""

from ray_resilience._compat.torch import checkpoint as torch_checkpoint
from ray_resilience.checkpoint.controller import planner
from ray_resilience.checkpoint.worker.state import writer
from ray_resilience.checkpoint.worker.state.entries import entries_of
from ray_resilience.checkpoint.worker.state.loader import Loader
from ray_resilience.checkpoint.worker.state.snapshot import Buffers
from ray_resilience.threads import in_background


def assign(local_plans):
    return [plan.unpack() for plan in planner.Planner().assign([plan.pack() for plan in local_plans])]


def write(folder, snapshots):
    write_plans = assign([writer.local_plan_of(snapshot) for snapshot in snapshots])
    written = [
        in_background(writer.write, snapshot, write_plans[rank], folder, rank)
        for rank, snapshot in enumerate(snapshots)
    ]
    torch_checkpoint.write_metadata(folder, [item for future in written for item in future.result()])


def save(folder, *states):
    write(folder, [Buffers().snapshot(entries_of(state)) for state in states])


def restore(folder, state, rank=0, resized=False):
    loader = Loader(entries_of(state), folder, rank, resized)
    loader.load()
    return loader
