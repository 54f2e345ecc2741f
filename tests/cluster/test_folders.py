"""Checkpointer.folder, latest and wait."""

import json
import time
from pathlib import Path

import pytest
import ray.train
import torch
from ray.train import CheckpointConfig

from ray_resilience import Checkpointer, attempt
from ray_resilience._compat.ray import actors as ray_actors
from ray_resilience.errors import AgreementError


def rank():
    return ray.train.get_context().get_world_rank()


def test_saves_reach_ray_as_reports_would(job):
    journal, seen = job.journal, job.journal.folder / "seen"

    class Listener(ray.train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            with seen.open("a") as file:
                print(json.dumps([metrics, checkpoint is not None]), file=file)

    def train():
        checkpointer = Checkpointer()
        assert checkpointer.latest() is None
        for step, loss in enumerate([0.5, 0.125, 0.75, 0.25, 1.0]):
            with checkpointer.folder(step, metrics={"loss": torch.tensor(loss), "rank": rank()}) as path:
                assert not list(Path(path).iterdir())
                (Path(path) / "parts").mkdir()
                (Path(path) / "parts" / f"{rank()}.gz").write_text(f"step {step} rank {rank()}")
            if step == 1:
                ray.train.report({"own": 1})
                checkpointer.wait()
                assert len(ray.train.get_all_reported_checkpoints()) == 2
        with pytest.raises(ZeroDivisionError), checkpointer.folder(5):
            raise ZeroDivisionError
        latest = Path(checkpointer.latest())
        journal.add("latest", texts=sorted(path.read_text() for path in latest.glob("parts/*")))

    keep = CheckpointConfig(num_to_keep=2, checkpoint_score_attribute="loss", checkpoint_score_order="min")
    result = job.fit(train, run={"checkpoint_config": keep, "callbacks": [Listener()]})

    assert journal.values("latest", "texts") == [["step 4 rank 0", "step 4 rank 1"]] * 2
    assert result.metrics == {"loss": 1.0, "rank": 0}
    assert Path(result.checkpoint.path, "checkpoint/parts/1.gz").read_text() == "step 4 rank 1"
    assert [metrics["loss"] for _, metrics in result.best_checkpoints] == [0.25, 0.125]
    assert job.stored_steps() == [1, 3, 4]
    reports = [json.loads(line) for line in seen.read_text().splitlines()]
    assert [metrics[1] for metrics, has_checkpoint in reports if has_checkpoint] == [
        {"loss": loss, "rank": 1} for loss in (0.5, 0.125, 0.75, 0.25, 1.0)
    ]
    assert job.local_files() == []


def test_a_save_on_one_rank_alone_fails_at_once_and_names_the_other(job):
    def train():
        if rank() == 0:
            with Checkpointer().folder(3) as path:
                Path(path, "model").touch()

    started = time.monotonic()
    with pytest.raises(ray.train.WorkerGroupError, match=r"step 3, but rank 1 on .* left the training") as failure:
        job.fit(train, timeout_s=300)
    assert isinstance(failure.value.worker_failures[0], AgreementError)
    assert time.monotonic() - started < 150
    assert job.stored_steps() == []


def test_a_manifest_that_is_large_enough_to_be_broadcast_survives_a_crash(job):
    journal, names = job.journal, [f"{number}-{'long' * 50}" for number in range(600)]

    def as_with_many_ranks(_controller):
        ray_actors._BROADCAST_FROM_TOTAL_BYTES = 256 << 10

    def train():
        ray.get(ray_actors.run_on_controller(attempt.current().controller, as_with_many_ranks))
        checkpointer = Checkpointer()
        if latest := checkpointer.latest():
            return journal.add("latest", texts={path.name: path.read_text() for path in Path(latest).iterdir()})
        with checkpointer.folder(1) as path:
            for name in names[rank() :: 2]:
                Path(path, name).write_text(name)
        assert checkpointer.latest()
        journal.crash_once()

    result = job.fit(train, max_failures=1)

    assert Path(result.checkpoint.path, "manifest.json").stat().st_size > 128 << 10
    assert journal.values("latest", "texts") == [{name: name for name in names}] * 2
