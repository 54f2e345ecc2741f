def test_every_nccl_group_has_the_timeout(run_ranks):
    code, output = run_ranks("""
        from datetime import timedelta
        import torch, torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        from ray_resilience._compat.torch_groups import all_groups, timeout_of
        from ray_resilience.timeouts.groups import apply_timeout

        apply_timeout(77)
        for _ in range(2):
            dist.init_process_group("nccl")
            dist.new_group()
            init_device_mesh("cuda", (1, 1), backend_override={0: ("nccl", dist.ProcessGroupNCCL.Options())})
            assert len(all_groups()) >= 3
            assert {timeout_of(group).total_seconds() for group in all_groups()} == {77}
            assert timeout_of(dist.new_group(timeout=timedelta(seconds=5))).total_seconds() == 5
            dist.destroy_process_group()
    """)
    assert code == 0, output


def test_a_stall_in_a_later_nccl_group_fails_at_the_timeout(run_ranks):
    code, output = run_ranks(
        """
        import os, time
        import torch, torch.distributed as dist
        from ray_resilience.timeouts.groups import apply_timeout

        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
        torch.cuda.set_device(int(os.environ["RANK"]))
        apply_timeout(20)
        dist.init_process_group("nccl")
        group, value = dist.new_group(), torch.ones(1, device="cuda")
        dist.all_reduce(value, group=group)
        torch.cuda.synchronize()
        if dist.get_rank() == 1:
            time.sleep(600)
        dist.all_reduce(value, group=group)
        torch.cuda.synchronize()
        time.sleep(200)
        """,
        ranks=2,
    )
    assert code != 0
    assert "Timeout(ms)=20000" in output
