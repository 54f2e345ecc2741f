def test_the_watchdogs_signals_on_one_gpu(run_ranks):
    code, output = run_ranks("""
        import torch, torch.distributed as dist
        from ray_resilience._compat import torch_collectives

        dist.init_process_group("nccl")
        for _ in range(3):
            dist.all_reduce(torch.ones(1, device="cuda"))
        torch.cuda.synchronize()
        last = torch_collectives.launches()[-1]
        assert (last.group, last.number, last.operation) == ("nccl 0", 3, "all_reduce"), last
        assert torch_collectives.entered() == {"nccl 0": 3}
    """)
    assert code == 0, output


def test_a_rank_that_waits_in_nccl_for_one_that_has_returned_is_a_deadlock(run_ranks):
    code, output = run_ranks(
        """
        import os, threading, time
        import torch, torch.distributed as dist
        from ray_resilience.hangs.reading import Reading
        from ray_resilience.hangs.sensor import Sensor
        from ray_resilience.hangs.verdict import judge

        torch.cuda.set_device(int(os.environ["RANK"]))
        dist.init_process_group("nccl")
        value, sensor = torch.ones(1, device="cuda"), Sensor()
        dist.all_reduce(value)
        value.item()
        if dist.get_rank() == 1:
            time.sleep(600)

        def watch():
            for _ in range(12):
                time.sleep(1)
                reading = sensor.read()
            found = judge([reading, Reading("returned", {"nccl 0": 1}, still_polls=9)])
            print(reading, found, flush=True)
            os._exit(0 if found and found.proved and not reading.waits[0].certain else 1)

        threading.Thread(target=watch).start()
        dist.all_reduce(value)
        value.item()
        """,
        ranks=2,
    )
    assert code == 0, output
