"""FSDP2 and DTensor state, onto the same and onto another number of ranks."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from ray_resilience import Checkpointer, PerRank
from testbed import plain


def sharded_state(seed):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.manual_seed(seed)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    # Seven rows do not split evenly, and one row leaves some ranks with nothing.
    model = torch.nn.Sequential(*(torch.nn.Linear(7, width) for width in (7, 7, 1)))
    model[1].weight = model[0].weight
    fully_shard(model, mesh=mesh)
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1),
        "columns": distribute_tensor(torch.randn(4, 5, dtype=torch.bfloat16), mesh, [Shard(1)]),
        "replica": distribute_tensor(torch.randn(3), mesh, [Replicate()]),
        "best": (SimpleNamespace(head=torch.nn.Linear(2, 2), score=seed), torch.nn.Linear(2, 2), seed),
        "mine": PerRank(f"{seed}/{dist.get_rank()}"),
    }


def take_step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.ones(2, 7)).sum().backward()
    state["optimizer"].step()


def digest(state):
    moments = [tensor for per_parameter in state["optimizer"].state.values() for tensor in per_parameter.values()]
    held, module, score = state["best"]
    best = [held.head.weight, module.weight, torch.tensor([held.score, score])]
    return plain.digest([*state["model"].parameters(), *moments, state["columns"], state["replica"], *best])


def test_fsdp2_restores_onto_two_ranks_and_onto_three(bare_job, run_log, tmp_path):
    journal = bare_job.journal

    def save():
        state, checkpointer = sharded_state(seed=0), Checkpointer()
        take_step(state)
        checkpointer.save(0, state)
        saved, weight = digest(state), state["model"][0].weight.full_tensor().tolist()
        take_step(state)

        fresh = sharded_state(seed=1)
        assert checkpointer.restore(fresh) == 0
        assert (digest(fresh), fresh["mine"].value) == (saved, f"0/{dist.get_rank()}")
        take_step(fresh)
        assert digest(fresh) == digest(state) != saved
        return saved, weight

    def restore():
        state = sharded_state(seed=2)
        step = Checkpointer().restore(state)
        journal.add("restored", step=step, digest=digest(state), mine=state["mine"].value)
        take_step(state)

    with bare_job.cluster.only({"cpus": 3}):
        result = bare_job.fit(save)
        bare_job.fit(restore, workers=3)

    saved, weight = result.return_value
    restored = sorted((entry["mine"], entry["step"], entry["digest"]) for entry in journal.entries("restored"))
    assert restored == [(f"2/{rank}", 0, saved) for rank in range(3)]
    assert any("PerRank state is left as it is: mine" in line for line in run_log())
    dcp_to_torch_save(f"{result.checkpoint.path}/checkpoint", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt", weights_only=False)
    assert whole["model"]["0.weight"].tolist() == whole["model"]["1.weight"].tolist() == weight
