"""One rank of the jobs in test_state_sharded.py: real Gloo ranks, without Ray."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullStateDictConfig,
    FullyShardedDataParallel as FSDP,
    ShardingStrategy,
    StateDictType,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from ray_resilience._compat.torch import checkpoint as torch_checkpoint
from ray_resilience.checkpoint.worker.state import writer
from ray_resilience.checkpoint.worker.state.entries import entries_of
from ray_resilience.checkpoint.worker.state.loader import Loader
from ray_resilience.checkpoint.worker.state.snapshot import Buffers
from ray_resilience.errors import CheckpointError, ConfigError
from testbed.forked_workers import xdist_workers
from tests.unit.state_files import assign
from tests.unit.state_samples import Plain, Record

FSDP1_OPTIONS = {
    "as_ray_builds_it": {},
    "nested": {"auto_wrap_policy": ModuleWrapPolicy([torch.nn.Linear]), "use_orig_params": True},
    "unsharded": {"sharding_strategy": ShardingStrategy.NO_SHARD},
    "rank0_only": {},
}


def run(folder, jobs, device="cpu"):
    """Run each job, given with its number of ranks."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    arguments = [folder, device, *(f"{job}={ranks}" for job, ranks in jobs.items())]
    command = [*xdist_workers.python(), "-m", __name__, *arguments]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def save(folder, state):
    folder.mkdir(exist_ok=True)
    snapshot, rank = Buffers().snapshot(entries_of(state)), dist.get_rank()
    write_plans = assign(gathered(writer.local_plan_of(snapshot)))
    placed = gathered(writer.write(snapshot, write_plans[rank], folder, rank))
    if rank == 0:
        torch_checkpoint.write_metadata(folder, itertools.chain.from_iterable(placed))
    dist.barrier()
    return snapshot


def restore(folder, state, resized=False):
    loader = Loader(entries_of(state), folder, dist.get_rank(), resized)
    loader.load()
    return loader.warnings


def network(seed):
    torch.manual_seed(seed)
    # Seven rows do not split evenly, and one row leaves some ranks with nothing.
    return torch.nn.Sequential(torch.nn.Linear(7, 7), torch.nn.LayerNorm(7), torch.nn.Linear(7, 1))


def fsdp1(seed, name, device):
    model = FSDP(network(seed).to(device), device_id=device, **FSDP1_OPTIONS[name])
    if name == "rank0_only":
        FSDP.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, FullStateDictConfig(True, rank0_only=True))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1)}


def held(seed, device):
    mesh, model = init_device_mesh(device.type, (dist.get_world_size(),)), network(seed).to(device)
    fully_shard(model, mesh=mesh)
    columns = distribute_tensor(torch.arange(20.0).reshape(4, 5) + seed, mesh, [Shard(1)])
    return {"run": Plain(model=model, optimizer=torch.optim.AdamW(model.parameters())), "table": Record(columns, seed)}


def step(model, optimizer, device):
    optimizer.zero_grad()
    output(model, device).sum().backward()
    optimizer.step()


def output(model, device):
    return model(torch.arange(14.0, device=device).reshape(2, 7).sin())


@torch.no_grad()
def result(model, device):
    return output(model, device).tolist()


def first_job(folder, device):
    results = {}
    for name in FSDP1_OPTIONS:
        state, fresh = fsdp1(0, name, device), fsdp1(1, name, device)
        step(*state.values(), device)
        pieces, results[name] = save(folder / name, state).pieces, result(state["model"], device)
        assert name == "unsharded" or pieces["model.0.weight"].data.shape[0] < 7, "a rank has copied the whole model"
        assert restore(folder / name, fresh) == []
        for each in (state, fresh):
            step(*each.values(), device)
        assert result(fresh["model"], device) == result(state["model"], device) != results[name]

    state, fresh = held(0, device), held(1, device)
    step(state["run"].model, state["run"].optimizer, device)
    save(folder / "held", state)
    results["held"] = result(state["run"].model, device)
    assert restore(folder / "held", fresh) == []
    for each in (state, fresh):
        step(each["run"].model, each["run"].optimizer, device)
    assert result(fresh["run"].model, device) == result(state["run"].model, device)
    torch.save(results, folder / f"results-{dist.get_rank()}.pt")

    mesh, local = state["table"].first.device_mesh, torch.full((4,), dist.get_rank() + 1.0, device=device)
    for placement in (Partial(), _StridedShard(0, split_factor=2)):
        with pytest.raises(ConfigError, match=r"'sum' is placed as .* redistribute"):
            save(folder / "partial", {"sum": DTensor.from_local(local, mesh, [placement])})
    save(folder / "partial", {"sum": Plain(it=DTensor.from_local(local, mesh, [Partial()]))})
    blank = {"sum": None}
    restore(folder / "partial", blank)
    assert blank["sum"].it.full_tensor().tolist() == [3] * 4


def resized_job(folder, device):
    results = torch.load(folder / "results-0.pt")
    for name in FSDP1_OPTIONS:
        state = fsdp1(2, name, device)
        if name != "unsharded":
            with pytest.raises(CheckpointError, match=r"optimizer of FSDP1.*as many workers"):
                restore(folder / name, state, resized=True)
            del state["optimizer"]
        restore(folder / name, state, resized=True)
        assert result(state["model"], device) == results[name]

    state = held(2, device)
    assert restore(folder / "held", state, resized=True) == []
    assert result(state["run"].model, device) == results["held"]
    step(state["run"].model, state["run"].optimizer, device)
    blank = {"table": None}
    restore(folder / "held", blank, resized=True)
    for table in (state["table"], blank["table"]):
        assert table.first.placements == (Shard(1),) and table.first.full_tensor().flatten().tolist() == list(range(20))
    with pytest.raises(CheckpointError, match="only onto as many workers"):
        restore(folder / "partial", {"sum": None}, resized=True)


def run_rank(rank, size, job, folder, kind):
    signal.alarm(120)
    device = torch.device("cpu") if kind == "cpu" else torch.device("cuda", rank)
    if kind == "cuda":
        torch.cuda.set_device(device)
    backend = "gloo" if kind == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{folder}/{job}.store", rank=rank, world_size=size)
    globals()[job](Path(folder), device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # The first optimizer would import it on every rank.

    for job, size in (argument.split("=") for argument in sys.argv[3:]):
        arguments = (int(size), job, *sys.argv[1:3])
        start_method = "fork" if sys.argv[2] == "cpu" else "spawn"
        torch.multiprocessing.start_processes(run_rank, arguments, int(size), start_method=start_method)
