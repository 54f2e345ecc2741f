"""Decides, from a checkpoint's records and this run's settings, where a training starts."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_resilience._compat import capabilities
from ray_resilience._compat.ray import data as ray_data
from ray_resilience._compat.transformers import trainer as hf_trainer
from ray_resilience._compat.transformers.loaders import TrainLoader
from ray_resilience.checkpoint.worker.session import Session
from ray_resilience.huggingface import changes, mapping, record as records
from ray_resilience.huggingface.record import Place, Record, Shape

_AS_THE_TRAINER_DOES = "The place in the data is worked out from the step alone, so rows may be dropped or repeated."


@dataclass
class Start:
    """
    Attributes:
        settings: Those that hold.
        saved_step: In the checkpoint.
        step: What that has become.
        record: None if the Trainer finds its place by itself, from the step.
        is_the_same_run: So the steps after the checkpoint should repeat.
        is_followed: False if the Trainer cuts a pass into steps in another way than ``shape`` tells.
    """

    shape: Shape
    settings: dict[str, str]
    saved_step: int = 0
    step: int = 0
    record: Record | None = None
    is_the_same_run: bool = True
    is_followed: bool = True
    warning: str | None = None


def decide(
    trainer: Any, loader: TrainLoader, folder: str | None, session: Session, steps_per_pass: int | None
) -> Start:
    """On every rank. ``steps_per_pass`` is the Trainer's count, or None if it has worked out its epoch already."""
    args, worker, can_steer = trainer.args, session.worker, steps_per_pass is not None
    counts = loader.rows, loader.rows_per_batch, loader.batches
    shape = Shape(worker.world_size, hf_trainer.batch_size_of(trainer), args.gradient_accumulation_steps, *counts)
    start = Start(shape, changes.settings_of(args, shape))
    start.is_followed = steps_per_pass in (None, shape.steps_per_pass(args.max_steps))  # Sequence parallelism differs.
    if folder is None:
        return start
    saved = hf_trainer.state_in(folder)
    start.saved_step = start.step = saved.global_step
    start.is_the_same_run = not args.ignore_data_skip
    first, own = records.read(Path(folder), 0), records.read(Path(folder), worker.rank)
    has_all = start.is_followed and first is not None and (own is not None or first.shape.workers != shape.workers)
    if own is not None and own.place.is_exhausted and not can_steer:
        own.place = Place(own.place.epoch + 1, is_mapped=own.place.is_mapped)
    fits = (mine := own or first) is not None and _fits(mine, start, args.max_steps, can_steer)
    votes = session.rpc.gather("reading the checkpoint", (has_all, fits))
    if not all(each for each, _ in votes) or first is None:
        then = hf_trainer.workers_that_saved(folder) or shape.workers, saved.train_batch_size or shape.batch_size
        if then != (shape.workers, shape.batch_size):
            start.is_the_same_run = False
            start.warning = (
                f"Step {start.step} was saved with {then[0]} worker(s) and batches of {then[1]}, and does not say "
                f"which rows it has had. {_AS_THE_TRAINER_DOES} To go on as before, resume with those numbers."
            )
        elif not args.ignore_data_skip:
            start.warning = (
                f"Step {start.step} was saved without the state of its loader, so the Trainer skips batches by itself. "
                "That is not exact for a collator that draws random numbers, group_by_length or an IterableDataset."
            )
        return start

    held = changes.held_by_checkpoint(first.settings, args, hf_trainer.has_optimizer(trainer, folder))
    start.warning = changes.describe(start.step, first.settings, start.settings, held)
    start.settings |= held
    if not all(each for _, each in votes):
        remedy = "" if can_steer else " Use prepare_trainer, or give ResilienceCallback to the Trainer's constructor."
        start.is_the_same_run, start.warning = False, f"{start.warning or ''} {_AS_THE_TRAINER_DOES}{remedy}".strip()
    elif not shape.has_the_steps_of(first.shape):
        # Other samplers take the accumulation into their order, or may.
        has_its_order = loader.is_iterable or (loader.order() or {}).get("kind") in ("random", "sequential")
        _map(start, first, own if has_its_order and shape.has_the_batches_of(first.shape) else None, args, loader)
    elif own is not None and not args.ignore_data_skip:
        start.record = dataclasses.replace(own, padding=first.padding)
    return start


def loop_step_of(place: Place, shape: Shape, max_steps: int) -> int:
    """Return the step from which the Trainer would work out this place. An exhausted pass is entered once more."""
    steps_per_pass = shape.steps_per_pass(max_steps)
    return place.epoch * steps_per_pass + min(place.steps, steps_per_pass - 1)


def _fits(record: Record, start: Start, max_steps: int, can_steer: bool) -> bool:
    then, now = record.shape, start.shape
    # The length of a dataset that is split among the workers changes with their number.
    is_comparable = then.workers == now.workers or (then.rows_per_batch and now.rows_per_batch)
    if is_comparable and then.rows != now.rows:
        return False
    return can_steer or (now.has_the_steps_of(then) and loop_step_of(record.place, now, max_steps) == start.step)


def _map(start: Start, first: Record, own: Record | None, args: Any, loader: TrainLoader) -> None:
    """``own`` is given if the batches are what they were, and only their number per step has changed."""
    is_ray_data = ray_data.batches_in(loader.outer) is not None
    finds_the_rest = own.position is not None if own else is_ray_data or _can_skip_rows(first, loader)
    max_steps = args.max_steps if args.max_steps > 0 else None
    abilities = args.ignore_data_skip, finds_the_rest, bool(capabilities.STEPS_AFTER_ANY_LAST_BATCH), own is not None
    rerun = mapping.Rerun(start.shape, max_steps, loader.drops_last, *abilities)
    start.step, place, explanation = mapping.map_onto(rerun, first.shape, first.place, start.step)
    start.is_the_same_run, start.warning = False, f"{start.warning} {explanation}"
    has_begun_again = place.phase == "before" and first.place.phase != "before"
    if own is not None and not has_begun_again:
        start.record = dataclasses.replace(own, place=place, padding=first.padding)
        return
    position = first.position if is_ray_data and not has_begun_again else None
    if place.skipped_rows and place.order is not None and place.order["kind"] == "by length":
        place.order = {"drawn_after": _draws_before_the_order(first)} | place.order
    elif place.phase == "within" and place.order is not None and place.order["kind"] == "stream":
        position = _position_in_a_stream(first, place.skipped_rows, loader)
    # Every rank gets rank 0's random state. The Trainer seeds them alike, and some samplers rely on that.
    start.record = dataclasses.replace(first, place=place, position=position, eval_positions={}, padding=None)


def _can_skip_rows(first: Record, loader: TrainLoader) -> bool:
    then, now = first.place.order, loader.order()
    if then is None or now is None or then["kind"] != now["kind"] or first.shape.rows_per_batch is None:
        return False
    if now["kind"] in ("random", "sequential"):
        return True
    if first.position is None:
        return False
    if now["kind"] == "by length":
        return True
    rows, size = first.place.skipped_rows + first.place.batches * first.shape.rows_per_batch, loader.inner.batch_size
    # Several loader workers take turns by the batch, so its size decides the order of the rows.
    has_its_order = loader.inner.num_workers <= 1 or first.position.get("batch_size") == size
    return rows % size == 0 and has_its_order and first.position["num_workers"] == loader.inner.num_workers


def _draws_before_the_order(first: Record) -> dict[str, Any]:
    position = first.position or {}
    return {"start": position.get("start"), "worker_seed": "workers_seed" not in position}


def _position_in_a_stream(first: Record, rows: int, loader: TrainLoader) -> dict[str, Any]:
    """Only rank 0 reads it."""
    size = loader.inner.batch_size
    batches = rows // size if loader.is_the_reader else 0
    return (first.position or {}) | {"batches": batches, "batch_size": size, "ahead": []}
