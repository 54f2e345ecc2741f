"""What differs between Python builds and releases of Ray. ``make test-range`` runs this on each stack."""

import sys
import time

import pytest
import ray.train
import ray.train.collective
import torch
import torch.distributed as dist

from ray_resilience import Checkpointer, DataLoader, ResilientTorchConfig
from ray_resilience._compat import capabilities
from ray_resilience._compat.ray import train as ray_train
from ray_resilience.errors import ConfigError
from testbed import plain
from testbed.cluster import LOCAL_DIR

BATCHES = 6


def test_a_job_with_a_loader_survives_a_killed_worker(job, run_log):
    """CI runs this on conda-forge's Python too."""
    journal = job.journal

    def new_state():
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(50_000, 1))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def take_step(state, batch):
        state["optimizer"].zero_grad()
        state["model"](batch).square().mean().backward()
        state["optimizer"].step()
        return plain.digest(state["model"].parameters())

    def train():
        rows = torch.randn(2 * BATCHES, 50_000, generator=torch.Generator().manual_seed(dist.get_rank()))
        uninterrupted = new_state()
        right = [take_step(uninterrupted, batch) for batch in rows.split(2)]

        state, checkpointer = new_state(), Checkpointer()
        start = checkpointer.restore(state) or 0
        journal.add("starts", step=start, python=sys.version)
        for step, batch in enumerate(DataLoader(rows[2 * start :], batch_size=2, num_workers=1), start + 1):
            journal.add("steps", step=step, weights=take_step(state, batch), right=right[step - 1])
            checkpointer.save(step, state)
            if step == 3:
                checkpointer.wait()
                if dist.get_rank() == 1:
                    journal.crash_once()

    job.fit(train, max_failures=1)
    assert journal.fired("crash")
    assert journal.values("starts", "step") == [0, 0, 3, 3]
    assert set(journal.values("starts", "python")) == {sys.version}
    assert sorted(journal.values("steps", "step")) == sorted([*range(1, BATCHES + 1)] * 2)
    assert journal.values("steps", "weights") == journal.values("steps", "right")
    assert len(set(journal.values("steps", "weights"))) == BATCHES
    assert job.stored_steps()[-1] == BATCHES
    said = [line for line in run_log() if "off with the installed versions" in line]
    assert said == ([] if capabilities.PREEMPTION_NOTICES else [capabilities.summary()])


def test_rays_barriers_are_counted_so_that_only_a_real_deadlock_is_called_one(job):
    journal = job.journal

    def train():
        for barrier in (ray.train.collective.barrier, lambda: ray.train.collective.broadcast_from_rank_zero(1)):
            barrier()
            journal.add("counts", count=ray_train.barriers_entered())
        if dist.get_rank() == 1:
            time.sleep(12)  # Longer than the proof of a deadlock takes.
        ray.train.report({})
        journal.add("counts", count=ray_train.barriers_entered())
        if dist.get_rank() == 0:
            ray.train.report({})

    with pytest.raises(ray.train.WorkerGroupError, match=r"(?is)rank 1 .*returned.*ray\.train\.report"):
        job.fit(train, timeout_s=600)
    assert sorted(journal.values("counts", "count")) == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("broken", "training_fails", "expected", "words"),
    [
        ("__init__", False, ray.train.ControllerError, "__init__ is broken"),
        ("close", False, ray.train.ControllerError, "close is broken"),
        ("close", True, ray.train.WorkerGroupError, "the first error"),
    ],
)
def test_an_error_at_the_controllers_start_or_end_reaches_fit(job, broken, training_fails, expected, words):
    def break_the_run():
        from ray_resilience.runtime.controller.run import Run

        original = getattr(Run, broken)

        def fail(*args):
            if broken == "close":
                original(*args)
            raise ConfigError(f"{broken} is broken")

        setattr(Run, broken, fail)
        return ray.train.UserCallback()

    class BreaksWhenUnpickled(ray.train.UserCallback):
        def __reduce__(self):
            return break_the_run, ()

    def train():
        if training_fails:
            raise ValueError("the first error")

    config = ResilientTorchConfig(local_dir=LOCAL_DIR)
    with pytest.raises(expected, match=words) as failure:
        job.fit(train, workers=1, torch_config=config, run={"callbacks": [BreaksWhenUnpickled()]})
    assert not isinstance(failure.value, ray.exceptions.RayError), "the controller crashed"
