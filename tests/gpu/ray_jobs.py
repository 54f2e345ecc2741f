"""Whole jobs on a Ray cluster of this machine: ``python -m tests.gpu.ray_jobs DEVICE WORKERS JOB``."""

import sys
import tempfile
from pathlib import Path

from testbed.cluster import Cluster, quiet_environment


def survives_a_crash(job, mode, options):
    from testbed import finetuning

    journal, recipe = job.journal, finetuning.Recipe(mode, "crash")
    job.fit(lambda: finetuning.finetune(journal, recipe) and None, max_failures=1, **options)
    starts = journal.values("starts", "step")
    assert journal.fired("crash") and starts[0] == 0 and starts[-1] > 0, starts
    # The steps after the last save were taken twice, and must have given the same weights.
    finetuning.check_outcome(journal, finetuning.weights_by_step(journal), workers=options["workers"])


def ends_a_deadlock(job, options):
    import ray.train.torch
    import torch
    import torch.distributed as dist

    def train():
        value = torch.ones(1, device=ray.train.torch.get_device())
        for _ in range(2 - dist.get_rank()):
            dist.all_reduce(value)
            value.item()

    try:
        job.fit(train, **options)
    except ray.train.TrainingFailedError as error:
        assert "Deadlock: rank 1 on" in str(error), error
    else:
        raise AssertionError("It finished.")


def starts_warm_on_its_own_gpu(job, options):
    import ray.train.torch
    import torch
    import torch.distributed as dist

    from ray_resilience.restart.spare import main as spare
    from testbed import spares

    journal, workers, on_gpus = job.journal, options["workers"], options["scaling"]["use_gpu"]

    def train():
        import transformers.trainer  # noqa: F401  It asks about CUDA as it is imported.

        device = ray.train.torch.get_device()
        total = torch.full((1,), dist.get_rank() + 1.0, device=device)
        dist.all_reduce(total)
        gpu = str(torch.cuda.get_device_properties(device).uuid) if on_gpus else dist.get_rank()
        seen = torch.cuda.device_count()
        journal.add("starts", warm=spare.is_warm(), gpu=gpu, seen=seen, total=total.item(), backend=dist.get_backend())
        if dist.get_rank() == 0 and not journal.fired("crash"):
            spares.wait_for(workers, timeout_s=120)
            journal.crash_once()
        dist.barrier()

    job.fit(train, max_failures=1, **options)
    starts = journal.entries("starts")
    assert [start["warm"] for start in starts] == [False] * workers + [True] * workers, starts
    assert len({start["gpu"] for start in starts[workers:]}) == workers, starts
    expected = (workers * on_gpus, workers * (workers + 1) / 2, "nccl" if on_gpus else "gloo")
    assert {(start["seen"], start["total"], start["backend"]) for start in starts} == {expected}, starts


def main(device, workers, name):
    quiet_environment()
    from testbed.jobs import Job

    options = {"workers": workers, "scaling": {"use_gpu": device == "cuda"}}
    with tempfile.TemporaryDirectory() as folder, Cluster(nodes=0, private_disks=False) as cluster:
        cluster.add_node(cpus=workers, gpus=workers * (device == "cuda"))
        job = Job(cluster, Path(folder))
        others = {"deadlock": ends_a_deadlock, "warm": starts_warm_on_its_own_gpu}
        others[name](job, options) if name in others else survives_a_crash(job, name, options)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
