"""Three passes over a Ray Data shard, with a worker killed in the second, two steps after a save."""

import collections
from collections.abc import Callable
from typing import Any
from unittest import mock

import pyarrow.parquet
import ray.data
import ray.train
import torch

from ray_resilience import Checkpointer, PerRank, ResumableBatches, RngState
from ray_resilience.huggingface import prepare_trainer
from testbed import resumes
from testbed.cluster import Cluster
from testbed.jobs import Job
from testbed.journal import Journal
from testbed.rows import Collator, row

ROWS, STEPS_PER_PASS = 24, 6
ONCE_EACH = {(epoch, number): 1 for epoch in range(3) for number in range(ROWS)}


def by_row_ids() -> Any:
    return ray.train.DataConfig(dataset_checkpoint_configs={"train": ray.train.DatasetCheckpointConfig(id_column="id")})


def in_a_plain_loop(journal: Journal) -> None:
    batches = ResumableBatches(ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=2))
    state: dict[str, Any] = {"batches": batches, "epoch": 0, "rng": PerRank(RngState())}
    checkpointer = Checkpointer()
    step = checkpointer.restore(state) or 0
    while state["epoch"] < 3:
        for batch in batches:
            step += 1
            journal.add("rows", step=step, epoch=state["epoch"], rows=batch["id"].tolist())
            torch.distributed.barrier()
            if step % 4 == 0:
                checkpointer.save(step, state)
            if step == 10:
                checkpointer.wait()
                if torch.distributed.get_rank() == 1:
                    journal.crash_once()
        state["epoch"] += 1


def under_the_trainer(journal: Journal) -> None:
    batches = ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=2)
    case = resumes.Case(arguments={"max_steps": 3 * STEPS_PER_PASS, "save_strategy": "steps", "save_steps": 4})
    trainer = resumes.build(journal, case, resumes.Watcher(), train_dataset=batches)
    take_step = trainer.training_step

    def training_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        taken = trainer.state.global_step
        journal.add("rows", step=taken + 1, epoch=taken // STEPS_PER_PASS, rows=inputs.pop("id").tolist())
        if taken == 10 and trainer.args.process_index == 1:
            journal.crash_once()
        return take_step(model, inputs, *args, **kwargs)

    trainer.training_step = training_step
    prepare_trainer(trainer).train()


def rows_kept(job: Job, train: Callable[[Journal], None], has_row_ids: bool) -> dict[tuple[int, int], int]:
    """Run the job, by row ids or else by order. Count the rows, by pass, of the steps that were not lost."""
    assert isinstance(job.cluster, Cluster)
    journal, folder = job.journal, job.storage.with_name("rows")
    folder.mkdir()
    for first in range(0, ROWS, 4):
        numbers = list(range(first, first + 4))
        columns = {name: each.tolist() for name, each in Collator()(list(map(row, numbers))).items()}
        pyarrow.parquet.write_table(pyarrow.table({"id": numbers, **columns}), folder / f"{first}.parquet")
    options = ray.data.DataContext.get_current().execution_options
    # One CPU reads, and one leaves out rows by their ids.
    with job.cluster.only({"cpus": 4}), mock.patch.object(options, "preserve_order", not has_row_ids):
        datasets = {"train": ray.data.read_parquet(str(folder), override_num_blocks=6).random_shuffle(seed=1)}
        config = by_row_ids() if has_row_ids else None
        job.fit(lambda: train(journal), max_failures=1, datasets=datasets, dataset_config=config)
    assert journal.fired("crash")
    kept = {(entry["rank"], entry["step"]): entry for entry in journal.entries("rows")}
    return collections.Counter((entry["epoch"], number) for entry in kept.values() for number in entry["rows"])
