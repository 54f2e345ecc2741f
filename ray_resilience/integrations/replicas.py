"""Checks that ranks which held the same weights still do."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
import xxhash
from torch.distributed.tensor import DTensor

from ray_resilience.attempt import WorkerAttempt
from ray_resilience.errors import AgreementError
from ray_resilience.rpc.worker import RpcClient


@contextlib.contextmanager
def staying_equal(model: torch.nn.Module, device: torch.device, worker: WorkerAttempt) -> Iterator[None]:
    """Raise on every rank if a parameter that was equal on all of them before the block differs after it.

    Looking before as well tells replicas from shards and experts, whichever library made those.
    """
    if worker.world_size == 1:
        yield
        return
    rpc = worker.get(RpcClient)
    own_names = [name for name, _ in model.named_parameters()]
    names = rpc.gather("comparing weights", own_names if worker.rank == 0 else None)[0]
    replicated = _matches_rank_zero(model, names, device)
    dist.all_reduce(replicated, op=dist.ReduceOp.MIN)
    yield
    differing = (replicated > _matches_rank_zero(model, names, device)).nonzero().flatten().tolist()

    def check() -> None:
        if differing:
            raise AgreementError(
                f"{len(differing)} parameters differ from rank 0's, such as {names[differing[0]]}. "
                "Look for code that changes the weights on some ranks only."
            )

    rpc.everywhere("checking the loaded weights", check)


def _matches_rank_zero(model: torch.nn.Module, names: list[str], device: torch.device) -> torch.Tensor:
    parameters = dict(model.named_parameters())
    own = torch.tensor([_digest(parameters.get(name)) for name in names], dtype=torch.int64, device=device)
    first = own.clone()
    dist.broadcast(first, src=0)
    return (own == first).int()


def _digest(parameter: torch.Tensor | None) -> int:
    if parameter is None or parameter.is_meta or not parameter.numel():
        return 0
    data = parameter.detach()
    data = data.to_local() if isinstance(data, DTensor) else data
    if type(data) is not torch.Tensor:
        return 0  # A quantised subclass has no plain bytes.
    return xxhash.xxh3_64_intdigest(data.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data) >> 1
