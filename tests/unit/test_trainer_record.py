"""tests/fixtures/trainer-state-1 is what two ranks added to a checkpoint at step 8. Never regenerate it."""

import json
from pathlib import Path

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.state import PartialState

from ray_resilience import randomness
from ray_resilience.dataloader.parent.resumable import position_of
from ray_resilience.errors import NewerFormatError
from ray_resilience.huggingface import record as records
from testbed.rows import Collator, Rows

FIXTURE = Path(__file__).parents[1] / "fixtures" / "trainer-state-1"


@pytest.mark.parametrize("rank", [0, 1])
def test_the_fixture_gives_the_batches_that_followed_its_save(rank):
    record = records.read(FIXTURE, rank)
    assert record.shape == records.Shape(2, 2, 1, rows=24, rows_per_batch=4, batches=6)
    assert (record.place.epoch, record.place.steps, record.settings["learning_rate"]) == (1, 2, "0.01")

    PartialState(cpu=True)
    plain = torch.utils.data.DataLoader(Rows(24, "augmented"), 2, shuffle=True, collate_fn=Collator("own generator"))
    seed = record.place.order["seed"]
    loader = prepare_data_loader(plain, num_processes=2, process_index=rank, use_seedable_sampler=True, data_seed=seed)
    loader.set_epoch(record.place.epoch)
    position_of(loader.base_dataloader).load_state_dict(record.position)
    randomness.set_globals(record.random)

    expected = json.loads((FIXTURE / "next_batches.json").read_text())[rank]
    assert len(expected) == 4
    assert [batch["input_ids"].tolist() for batch in loader] == expected


def test_a_later_format_is_refused(tmp_path):
    torch.save({"format": 2}, tmp_path / "resilience_state_0.pth")
    with pytest.raises(NewerFormatError, match="Upgrade"):
        records.read(tmp_path, 0)


def test_a_rank_fetches_its_own_and_rank_0s():
    assert [records.is_another_ranks(f"resilience_state_{rank}.pth", 2) for rank in (0, 2, 22)] == [False, False, True]
