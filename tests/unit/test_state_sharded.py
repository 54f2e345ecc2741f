"""FSDP1, and DTensors inside objects, on real ranks. The jobs are in state_ranks.py."""

import pytest
import torch

from ray_resilience.errors import CheckpointError
from tests.unit import state_ranks
from tests.unit.state_files import restore


def test_two_ranks_then_three_then_a_plain_model(tmp_path):
    state_ranks.run(tmp_path, {"first_job": 2, "resized_job": 3})

    # Ray does not wrap the model of a single worker.
    model, folder = state_ranks.network(3), tmp_path / "as_ray_builds_it"
    with pytest.raises(CheckpointError, match="optimizer of FSDP1"):
        restore(folder, {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, resized=True)
    restore(folder, {"model": model}, resized=True)
    assert state_ranks.result(model, "cpu") == torch.load(tmp_path / "results-0.pt")["as_ray_builds_it"]
