"""The fingerprints of the steps after a save, and the verdict after a resume."""

import contextlib
import random

import pytest
import torch

from ray_resilience.replay import controller
from ray_resilience.replay.protocol import Result
from ray_resilience.replay.worker import check as checks, digests
from tests.unit.one_worker import one_worker


@pytest.fixture
def attempts(tmp_path, monkeypatch):
    """Returns a function that starts an attempt, and the list of verdicts."""
    verdicts, numbers = [], iter(range(1, 9))
    monkeypatch.setattr(controller.events, "note", lambda kind, **fields: kind == "replay" and verdicts.append(fields))
    monkeypatch.setattr(checks, "_ALLOWANCE_S", 60)

    def start():
        worker = run.start_attempt(next(numbers))
        check = worker.get(checks.ReplayCheck)
        check.keep_in(run.disk.root, contextlib.nullcontext)
        return check

    with one_worker(tmp_path) as run:
        yield start, verdicts


def take_steps(check, last, other_batch_at=None, other_draw_at=None):
    torch.manual_seed(0)
    for step in range(9, last + 1):
        torch.rand(1 + (step == other_draw_at))
        check.step(
            step, [{"tokens": torch.tensor([step, step == other_batch_at]), "path": f"{random.getstate()[1][0]}"}]
        )
        torch.rand(1)


@pytest.mark.parametrize(
    ("change", "exact", "words"),
    [
        ({}, True, "steps 9 to 11 repeated exactly"),
        ({"other_batch_at": 10}, False, "at step 10, rank 0 on h had other data than"),
        ({"other_draw_at": 11}, False, "at step 11, rank 0 on h had another random state (torch's) than"),
    ],
)
def test_the_verdict_names_the_first_step_that_differs_and_how(attempts, change, exact, words):
    start, verdicts = attempts
    check = start()
    check.saved("eight", 8)
    take_steps(check, 11)

    random.seed(1)  # No step draws from it.
    check = start()
    check.resumed("eight", 8)
    take_steps(check, 14, **change)

    [verdict] = verdicts
    assert verdict["exact"] is exact
    assert words in verdict["text"]


def test_the_first_steps_after_a_save_are_checked_even_when_the_allowance_is_spent(attempts, monkeypatch):
    start, verdicts = attempts
    monkeypatch.setattr(checks, "_ALLOWANCE_S", -60)
    monkeypatch.setattr(checks, "_SHARE_OF_TIME", 1e-9)
    check = start()
    check.saved("eight", 8)
    take_steps(check, 20)
    check = start()
    check.resumed("eight", 8)
    take_steps(check, 20)

    [verdict] = verdicts
    assert "steps 9 to 12 repeated exactly" in verdict["text"]


@pytest.mark.parametrize(("name", "compare"), [("another save", True), ("eight", False)])
def test_without_steps_to_compare_there_is_no_verdict(attempts, name, compare):
    start, verdicts = attempts
    check = start()
    check.saved("eight", 8)
    take_steps(check, 11)
    check = start()
    check.resumed(name, 8, compare)
    take_steps(check, 11, other_batch_at=9)
    check.conclude()
    assert verdicts == []


def test_of_many_ranks_those_that_differ_first_are_named():
    results = {0: Result(1, 12), 1: Result(1, 11, ("batch",)), 2: Result(1, 10, ("cuda",)), 3: Result(1, 10, ("cuda",))}
    step, ranks, text = controller.describe_difference(8, results, str)
    assert (step, ranks) == (10, [2, 3])
    assert "another random state (CUDA's)" in text
    assert "other data" not in text
    assert "No fingerprints of rank 1 were left" in controller.describe_match(9, 10, {1})


@pytest.mark.parametrize("shape", [(4, 8), (8, 3, 224, 224)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_batch_with_one_other_row_has_another_digest(shape, dtype):
    batch = torch.rand(shape).to(dtype)
    other = torch.cat([batch[:-1], torch.rand(1, *shape[1:]).to(dtype)])
    assert digests.of_batch([batch]) == digests.of_batch([batch.clone()]) != digests.of_batch([other])


def test_the_values_on_a_device_are_not_read():
    assert digests.of_batch(torch.empty(2, 3, device="meta")) != digests.of_batch(torch.empty(2, 4, device="meta"))
