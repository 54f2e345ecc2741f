import inspect

from torch.distributed import device_mesh, distributed_c10d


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
