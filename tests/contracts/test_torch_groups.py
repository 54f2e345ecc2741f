import inspect
import threading

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from ray_resilience._compat.torch import collectives as torch_collectives


def test_groups_read_their_default_timeouts_from_module_variables():
    source = inspect.getsource(distributed_c10d._get_default_timeout)
    assert "return default_pg_timeout" in source and "return default_pg_nccl_timeout" in source
    for creator in (
        distributed_c10d.init_process_group,
        distributed_c10d.split_group,
        distributed_c10d._new_group_with_tag,
    ):
        assert "_get_default_timeout(" in inspect.getsource(creator)
    assert callable(device_mesh.new_group) and callable(device_mesh.split_group)


def test_the_counters_and_the_flight_recorder():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = dist.new_group()
        for _ in range(2):
            dist.all_reduce(torch.ones(1), group=group)
        last = torch_collectives.launches()[-1]
        assert torch_collectives.entered() == {"gloo 0": 0, "gloo 1": 2}
        assert (last.group, last.number, last.operation, last.thread) == (
            "gloo 1",
            2,
            "all_reduce",
            threading.get_ident(),
        )
        assert list(torch_collectives.members_of("gloo 1")) == [0]
    finally:
        dist.destroy_process_group()
    assert torch.autograd.graph._engine_run_backward.__name__ == "_engine_run_backward"
