"""A plain loop that resumes is the same run, or says so. Also Ray Data, in a plain loop and under the Trainer."""

import re

import pytest
import ray.data
import ray.train.torch
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torchdata.stateful_dataloader import StatefulDataLoader

from ray_resilience import Checkpointer, DataLoader, PerRank, ResumableBatches, protect_loader
from ray_resilience._compat import capabilities
from ray_resilience.checkpoint.worker.state.entries import entries_of
from testbed import plain, resumes, shards
from testbed.rows import Collator, Rows

OPTIONS = {"batch_size": 4, "shuffle": True, "collate_fn": Collator("torch")}
LOADERS = {
    "torchdata": lambda: PerRank(StatefulDataLoader(Rows(12), batch_size=4, shuffle=True, collate_fn=Collator())),
    "ours": lambda: DataLoader(Rows(12, "augmented"), **OPTIONS),
    "ours with workers": lambda: DataLoader(Rows(12, "augmented"), num_workers=2, persistent_workers=True, **OPTIONS),
    "prepared by Ray": lambda: protect_loader(ray.train.torch.prepare_data_loader(DataLoader(Rows(24), **OPTIONS))),
}


def new_state(new_loader):
    state = plain.new_state(torch.distributed.get_rank())
    optimizer = ZeroRedundancyOptimizer(
        [each for each in state["model"].parameters() if each.dtype == torch.float32], torch.optim.AdamW, lr=0.05
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return state | {"optimizer": optimizer, "scheduler": scheduler, "loader": new_loader(), "epoch": 0}


def loop(state, after_step=lambda step: None, after_epoch=lambda step: None, step=0):
    """Three epochs of three steps. Return each step's weights."""
    weights, loader = {}, state["loader"].value if isinstance(state["loader"], PerRank) else state["loader"]
    while state["epoch"] < 3:
        if hasattr(getattr(loader, "_dataloader", loader).sampler, "set_epoch"):
            loader._dataloader.sampler.set_epoch(state["epoch"])
        for batch in loader:
            inputs = batch["input_ids"][:, :7].float() / 64
            state["optimizer"].zero_grad()
            (state["model"](inputs) - inputs).square().mean().backward()
            state["optimizer"].step()
            state["scheduler"].step()
            step += 1
            weights[step] = plain.digest(state["model"].parameters())
            after_step(step)
        state["epoch"] += 1
        after_epoch(step)
    return weights


def cut_short(state, save_at, after_the_epoch):
    checkpointer = Checkpointer()
    entries_of(state)  # All that restore() does on a new run. Here it would find the case before.

    def after_step(step):
        if step == save_at and not after_the_epoch:
            checkpointer.save(step, state)
        if step == save_at + 2:
            raise resumes.Fault

    with pytest.raises(resumes.Fault):
        loop(state, after_step, lambda step: step == save_at and after_the_epoch and checkpointer.save(step, state))


def test_loaders_and_a_sharded_optimizer_resume_bit_for_bit_in_an_epoch_and_at_its_end(job, run_log):
    journal, saves = job.journal, [(4, False), (3, False), (3, True)]

    def train():
        for name, new_loader in LOADERS.items():
            whole = loop(new_state(new_loader))
            for save_at, after_the_epoch in saves:
                cut_short(new_state(new_loader), save_at, after_the_epoch)
                state = new_state(new_loader)
                step = Checkpointer().restore(state)
                resumed = loop(state, step=step)
                same = resumed == {number: weights for number, weights in whole.items() if number > save_at}
                journal.add("runs", case=[name, save_at, after_the_epoch], same=same, steps=len(set(whole.values())))
        state = new_state(LOADERS["ours"])
        del state["rng"]
        cut_short(state, 4, False)
        state = new_state(LOADERS["ours"])
        del state["rng"]
        loop(state, step=Checkpointer().restore(state))

    job.fit(train)

    runs = journal.entries("runs")
    assert len(runs) == 2 * len(LOADERS) * len(saves)
    assert [run["case"] for run in runs if not run["same"] or run["steps"] != 9] == []
    assert sum("repeated exactly" in line for line in run_log()) == (len(LOADERS) - 1) * len(saves)
    [warning] = [line for line in run_log() if "is not the same run" in line]
    assert re.search(r"at step 5, .* another random state \(.*torch's\).*RngState", warning)


def test_a_shard_in_order_repeats_its_steps_under_the_trainer(bare_job, run_log):
    assert shards.rows_kept(bare_job, shards.under_the_trainer, has_row_ids=False) == shards.ONCE_EACH
    assert any(re.search(r"steps 9 to 1[01] repeated exactly", line) for line in run_log())
    assert not [line for line in run_log() if "will drop some rows" in line]


@pytest.mark.skipif(not capabilities.ROW_ID_CHECKPOINTS, reason="Ray Data has no row ids")
def test_a_shard_with_row_ids_gives_each_row_once_per_pass_in_a_plain_loop(bare_job, run_log):
    assert shards.rows_kept(bare_job, shards.in_a_plain_loop, has_row_ids=True) == shards.ONCE_EACH
    assert not [line for line in run_log() if "will drop some rows" in line or "is not the same run" in line]


def test_a_shard_that_cannot_promise_once_each_says_so_at_the_start(job, run_log):
    def train():
        ResumableBatches(ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=2))

    config = shards.by_row_ids() if capabilities.ROW_ID_CHECKPOINTS else None  # Ray ignores them for rows in memory.
    job.fit(train, datasets={"train": ray.data.from_items([{"id": 0}, {"id": 1}])}, dataset_config=config)

    [warning] = [line for line in run_log() if "will drop some rows" in line]
    assert "preserve_order = True" in warning
