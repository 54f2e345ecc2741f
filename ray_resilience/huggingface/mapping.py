"""Finds the step and the place in the data for a rerun with other workers, batch size or accumulation. It is pure."""

import dataclasses
from typing import NamedTuple

from ray_resilience.errors import CheckpointError
from ray_resilience.huggingface.record import Place, Shape


class Rerun(NamedTuple):
    """What the rerun is and can do.

    Attributes:
        max_steps: None if the training's length is given in epochs.
        begins_the_pass_again: The user has set ``ignore_data_skip``.
        finds_the_rest: The loader can leave out the rows that this pass has had.
        steps_after_any_batch: The Trainer takes a step also when a pass ends sooner than it expects.
        has_the_same_batches: Only their number per step has changed.
    """

    shape: Shape
    max_steps: int | None
    drops_last: bool
    begins_the_pass_again: bool
    finds_the_rest: bool
    steps_after_any_batch: bool
    has_the_same_batches: bool


class Mapped(NamedTuple):
    step: int
    place: Place
    explanation: str


def map_onto(rerun: Rerun, then: Shape, place: Place, step: int) -> Mapped:
    """Each row of the pass is still trained once. By epochs, the step becomes the one that is as far from the end."""
    now = rerun.shape
    steps_per_pass = now.steps_per_pass(rerun.max_steps or 0)
    new = dataclasses.replace(place, is_mapped=True)
    if place.phase == "before" or (rerun.begins_the_pass_again and place.phase == "within"):
        new, steps_left = Place(place.epoch, is_mapped=True), steps_per_pass
        data = f"Pass {place.epoch + 1} begins at its first row."
    elif place.phase == "after":
        new.steps, steps_left, data = steps_per_pass, 0, f"Pass {place.epoch + 1} was complete."
    else:
        batches_left, data = _leave_out_what_was_trained(rerun, then, new, step)
        steps_left = 0
        if batches_left is not None and now.batches is not None:
            new.steps, spare = divmod(now.batches - batches_left, now.accumulation)
            steps_left, new.is_exhausted = -(-batches_left // now.accumulation), batches_left == 0
            if spare and batches_left % now.accumulation and not rerun.steps_after_any_batch:
                raise _refusal(step, then, "this release of transformers would lose the pass's last step")
    if rerun.max_steps is not None:
        return Mapped(step, new, f"{data} Step {step} and the schedule stay, since max_steps sets the length.")
    mapped = (place.epoch + 1) * steps_per_pass - steps_left
    steps = f"A pass now has {steps_per_pass} steps, so step {step} becomes step {mapped}"
    return Mapped(mapped, new, f"{data} {steps}, and the learning-rate schedule goes on from there.")


def _leave_out_what_was_trained(rerun: Rerun, then: Shape, place: Place, step: int) -> tuple[int | None, str]:
    """Change the place. Return how many batches the pass has left, if it has a length, and a sentence."""
    now, rest = rerun.shape, f"Pass {place.epoch + 1} goes on with the rows that it has not had."
    if not rerun.finds_the_rest:
        raise _refusal(step, then, "this sampler or dataset does not tell which rows are left")
    if then.rows_per_batch is None or now.rows_per_batch is None:  # The loader's own state knows.
        return (None if now.batches is None else now.batches - place.batches), rest
    trained = place.skipped_rows + place.batches * then.rows_per_batch
    if not rerun.has_the_same_batches:
        place.skipped_rows, place.batches = trained, 0
    if now.rows is None:
        return None, rest
    whole, partial = divmod(left := max(now.rows - trained, 0), now.rows_per_batch)
    rest = f"Pass {place.epoch + 1} goes on with the {left} of {now.rows} rows that it has not had."
    return whole + (partial > 0 and not rerun.drops_last), rest


def _refusal(step: int, then: Shape, reason: str) -> CheckpointError:
    return CheckpointError(
        f"Step {step} was saved in the middle of a pass, with {then.workers} worker(s), batches of {then.batch_size} "
        f"and gradient_accumulation_steps={then.accumulation}. It cannot go on with other numbers, because {reason}. "
        "Resume with those numbers, or set ignore_data_skip=True to begin that pass again."
    )
