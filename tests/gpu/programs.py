"""What the ranks of each check do. Most also run on Gloo, which shows that they hold no plain bugs."""

import contextlib
import os
import pickle
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ray_resilience._compat.torch import collectives as torch_collectives, flight_recorder, groups as torch_groups
from ray_resilience.timeouts.groups import apply_timeout

SHORT_TIMEOUT_S = 15
PAUSE_S = 10
FOR_GOOD_S = 600


def _exchange(rank):
    """With the next and the previous rank. NCCL lets a batch name the rank itself, and Gloo does not."""
    if rank.on_gpu or rank.size > 1:
        after, before = (rank.number + 1) % rank.size, (rank.number - 1) % rank.size
        steps = [dist.P2POp(dist.isend, rank.ones(), after), dist.P2POp(dist.irecv, received := rank.ones(), before)]
        for work in dist.batch_isend_irecv(steps):
            work.wait()
        received.item()


def _coalesce(rank):
    with dist.distributed_c10d._coalescing_manager(device=rank.device if rank.on_gpu else None):
        rank.all_reduce(), rank.all_reduce()
    if rank.on_gpu:  # Tensors of unequal sizes go as a batch of broadcasts.
        dist.all_gather([rank.ones(1 + other) for other in range(rank.size)], rank.ones(1 + rank.number))
    rank.ones().item()


def _keep_the_gpu_busy(seconds):
    """Queue that much work, and return."""
    cycles = 200_000_000
    torch.cuda._sleep(cycles), torch.cuda.synchronize()
    started = time.monotonic()
    torch.cuda._sleep(cycles), torch.cuda.synchronize()
    torch.cuda._sleep(int(cycles * seconds / (time.monotonic() - started)))


def entries(rank):
    rank.join()
    rank.all_reduce(), rank.all_reduce().item()
    key, read = f"{rank.backend} 0", getattr(flight_recorder, rank.backend)
    last = read().launches[-1]
    assert (last.group, last.number, last.operation) == (key, 3, "all_reduce"), last
    assert torch_collectives.entered() == {key: 3}
    _coalesce(rank), _exchange(rank)
    time.sleep(2)
    recording = read()
    assert all(launch.finished for launch in recording.launches), recording.launches
    if rank.on_gpu:
        assert [transfer.operation for launch in recording.launches for transfer in launch.transfers] == [
            "send",
            "recv",
        ]
        assert sum(recording.transfers.values()) == 2
        assert torch_collectives.entered() == {key: recording.launches[-1].number}
        group = torch_collectives.nccl_groups()[key]
        assert list(group.ranks) == list(range(rank.size)) and group.timeout_s == last.timeout_s
        assert recording.by_hook or group.group_id == last.group_id


def settings(rank):
    rank.join()
    assert rank.all_reduce().item() == rank.size and "TORCH_NCCL_NAN_CHECK" not in os.environ


def timeouts(rank):
    apply_timeout(77, contextlib.ExitStack())
    for _ in range(2):
        dist.init_process_group(rank.backend, store=dist.HashStore(), rank=0, world_size=1)
        dist.new_group()
        options = dist.ProcessGroupNCCL.Options() if rank.on_gpu else None
        init_device_mesh(rank.device.type, (1, 1), backend_override={0: (rank.backend, options)})
        assert len(torch_groups.all_groups()) >= 3
        assert {torch_groups.timeout_of(group).total_seconds() for group in torch_groups.all_groups()} == {77}
        assert torch_groups.timeout_of(dist.new_group(timeout=timedelta(seconds=5))).total_seconds() == 5
        dist.destroy_process_group()


def pauses(rank):
    rank.join()
    _coalesce(rank), _exchange(rank)
    rank.watch()
    time.sleep(PAUSE_S)


def stuck_behind_a_kernel(rank):
    rank.join()
    group = rank.group(SHORT_TIMEOUT_S)
    value = rank.ones()
    _keep_the_gpu_busy(3 * SHORT_TIMEOUT_S)
    rank.watch()
    dist.all_reduce(value, group=group)
    value.item()


def captures_a_graph(rank):
    rank.join()
    value, graph = rank.all_reduce(), torch.cuda.CUDAGraph()
    value.add_(1)
    rank.watch()
    with torch.cuda.graph(graph):
        value.add_(1)
        time.sleep(PAUSE_S / 2)
    graph.replay()
    assert value.item() == rank.size + 2
    time.sleep(PAUSE_S / 2)


def has_one_context(rank):
    rank.join()
    rank.watch()
    time.sleep(PAUSE_S / 2)
    status = pickle.loads((rank.folder / f"status-{rank.number}").read_bytes())
    assert status.flight_recorder, "the recorder was not read"
    contexts = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
    assert contexts == [rank.number]


def misses_the_first_collective(rank):
    rank.join()
    rank.watch()
    if rank.number == 1:
        time.sleep(FOR_GOOD_S)
    rank.all_reduce(dist.new_group(timeout=timedelta(seconds=SHORT_TIMEOUT_S))).item()


def is_too_slow(rank):
    rank.join()
    group = rank.group(SHORT_TIMEOUT_S)
    rank.watch()
    if rank.number == 1:
        time.sleep(FOR_GOOD_S)
    rank.all_reduce(group).item()
    time.sleep(FOR_GOOD_S)


def returns_early(rank):
    rank.join()
    alone = dist.new_group([0])
    if rank.number == 0:
        rank.all_reduce(alone).item()
    rank.watch()
    if rank.number == 0:
        doomed, _queued_behind = rank.all_reduce(), rank.all_reduce(alone)
        doomed.item()


def _pass_on(rank):
    value = rank.ones()
    dist.send(value, 0) if rank.number == 1 else dist.recv(value, 1)
    return value


def has_a_slow_stage(rank):
    rank.join()
    _pass_on(rank).item()
    rank.watch()
    if rank.number == 1:
        time.sleep(FOR_GOOD_S)
    _pass_on(rank).item()


def never_sends(rank):
    rank.join()
    _pass_on(rank).item()
    rank.watch()
    if rank.number == 0:
        _pass_on(rank).item()


def sends_and_returns(rank):
    rank.join()
    _pass_on(rank).item()
    if rank.number == 0 and rank.on_gpu:
        _keep_the_gpu_busy(1.5 * PAUSE_S)
    rank.watch()
    _pass_on(rank).item()


def preloads(rank):
    from ray_resilience.dataloader.parent.protect import DataLoader

    (rank.folder / "asks_torch.py").write_text("import torch; torch.cuda.is_available()")
    (rank.folder / "asks_cuda.py").write_text("import torch; torch.version.cuda and torch._C._cuda_getDeviceCount()")
    sys.path.append(str(rank.folder))
    device = str(rank.device)

    def collate(_):
        return torch.ones(1, device=device).item(), "asks_torch" in sys.modules, "asks_cuda" in sys.modules

    (found,) = DataLoader([0], num_workers=1, collate_fn=collate, preload=["asks_cuda", "asks_torch"])
    assert tuple(found) == (1, True, not torch.cuda.is_available()), found


def is_in_the_inventory(rank):
    from ray_resilience.gpus.node import nvml

    _held = rank.ones(1 << 27)
    inventory, uuid = nvml.inventory(), str(torch.cuda.get_device_properties(rank.device).uuid)
    (gpu,) = (gpu for gpu in inventory.gpus if gpu.uuid.endswith(uuid))
    assert gpu.users and not inventory.unreadable, inventory
