"""The step and the place in the data, for a rerun with other workers, batch size or accumulation."""

import pytest
from hypothesis import given, settings, strategies

from ray_resilience.errors import CheckpointError
from ray_resilience.huggingface.mapping import Rerun, map_onto
from ray_resilience.huggingface.record import Place, Shape


def shape(rows, workers, batch_size, accumulation=1):
    return Shape(workers, batch_size, accumulation, rows, workers * batch_size, -(-rows // (workers * batch_size)))


def rerun(new, **changes):
    return Rerun(new, None, False, False, True, True, False)._replace(**changes)


def test_two_thirds_of_the_rows_are_two_thirds_of_the_steps():
    step, place, text = map_onto(rerun(shape(48, 2, 2)), shape(48, 1, 2), Place(0, 16, 16), 16)
    assert (step, place) == (8, Place(0, 8, 0, skipped_rows=32, is_mapped=True))
    assert "the 16 of 48 rows" in text
    assert "step 16 becomes step 8" in text


def test_max_steps_keeps_the_step():
    step, place, _ = map_onto(rerun(shape(48, 2, 2), max_steps=30), shape(48, 1, 2), Place(0, 16, 16), 16)
    assert (step, place.skipped_rows) == (16, 32)


def test_unknown_rows_are_refused_in_a_pass_and_not_at_its_edge():
    blind, then = rerun(shape(48, 2, 2), finds_the_rest=False), shape(48, 1, 2)
    with pytest.raises(CheckpointError, match=r"1 worker.*does not tell which rows are left.*ignore_data_skip=True"):
        map_onto(blind, then, Place(1, 16, 16), 40)
    assert map_onto(blind, then, Place(1), 24).step == 12
    assert map_onto(blind, then, Place(0, 24, 24, is_exhausted=True), 24).step == 12
    again = map_onto(blind._replace(begins_the_pass_again=True), then, Place(1, 16, 16), 40)
    assert (again.step, again.place.phase) == (12, "before")


def test_a_trainer_that_would_lose_a_short_last_step_is_refused():
    old = rerun(shape(48, 2, 2, accumulation=4), steps_after_any_batch=False)
    with pytest.raises(CheckpointError, match="would lose the pass's last step"):
        map_onto(old, shape(48, 1, 2), Place(0, 2, 2), 2)


numbers = strategies.tuples(*[strategies.integers(1, 5)] * 3)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(strategies.integers(2, 200), numbers, numbers, strategies.integers(0, 2), strategies.data())
def test_the_trainers_loop_has_room_for_the_rest_and_ends_the_pass_on_its_last_step(rows, old, new, epoch, data):
    then, now = shape(rows, *old), shape(rows, *new)
    if then.steps_per_pass(0) == 1:
        return
    steps = data.draw(strategies.integers(1, then.steps_per_pass(0) - 1))
    step, place, _ = map_onto(
        rerun(now, has_the_same_batches=now.has_the_batches_of(then)),
        then,
        Place(epoch, steps, steps * then.accumulation),
        0,
    )

    trained = place.skipped_rows + place.batches * now.rows_per_batch
    assert trained == steps * then.accumulation * then.rows_per_batch
    batches_left = -(-(rows - trained) // now.rows_per_batch)
    assert 0 <= place.steps * now.accumulation <= now.batches - batches_left
    assert step + -(-batches_left // now.accumulation) == (epoch + 1) * now.steps_per_pass(0)
