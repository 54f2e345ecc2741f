"""What each rank adds to a Trainer's checkpoint, so that a resume can go on with the same batches and draws."""

import dataclasses
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from ray_resilience.errors import NewerFormatError

_FORMAT = 1
_NAME = re.compile(r"resilience_state_(\d+)\.pth")


@dataclass(frozen=True)
class Shape:
    """How the rows are cut into steps. A count is None where the loader does not tell it.

    Attributes:
        batch_size: Of one rank.
        rows_per_batch: Of all ranks together.
        batches: Of one rank in a pass.
    """

    workers: int
    batch_size: int
    accumulation: int
    rows: int | None
    rows_per_batch: int | None
    batches: int | None

    def has_the_batches_of(self, other: "Shape") -> bool:
        return (self.workers, self.batch_size) == (other.workers, other.batch_size)

    def has_the_steps_of(self, other: "Shape") -> bool:
        return self.has_the_batches_of(other) and self.accumulation == other.accumulation

    def steps_per_pass(self, max_steps: int) -> int:
        """As the Trainer counts. To it, a loader without a length has one pass that is as long as the training."""
        return max_steps if self.batches is None else max(1, -(-self.batches // self.accumulation))


@dataclass
class Place:
    """Where all ranks are in the data.

    Attributes:
        epoch: The number of the pass, from 0.
        steps: Taken in it, as the Trainer's loop counts them.
        batches: Taken in it, after ``skipped_rows``.
        skipped_rows: Trained in it under another shape.
        is_exhausted: The pass has no more batches, and the Trainer has yet to end the epoch.
        is_mapped: The shape has changed at some time, so the step no longer tells the pass.
        order: What decides the order of this pass, if that is known.
    """

    epoch: int = 0
    steps: int = 0
    batches: int = 0
    skipped_rows: int = 0
    is_exhausted: bool = False
    is_mapped: bool = False
    order: dict[str, Any] | None = None

    @property
    def phase(self) -> Literal["before", "within", "after"]:
        return "after" if self.is_exhausted else "within" if self.batches or self.skipped_rows else "before"


@dataclass
class Record:
    """Only plain values and tensors.

    Attributes:
        random: The global generators when the save ended, after every ``on_save``.
        random_at_epoch_begin: And before this pass's ``on_epoch_begin``.
        position: The train loader's own state. None if only the Trainer's way of skipping batches is left.
        eval_positions: Those of evaluation loaders with persistent workers.
        padding: The rows that will fill up this pass's last batch. Only rank 0 keeps them.
    """

    shape: Shape
    place: Place
    settings: dict[str, Any]
    random: dict[str, Any]
    random_at_epoch_begin: dict[str, Any]
    position: dict[str, Any] | None
    eval_positions: dict[str, Any] = field(default_factory=dict)
    padding: dict[str, torch.Tensor] | None = None


def write(folder: Path, rank: int, record: Record) -> None:
    parts = {"shape": dataclasses.asdict(record.shape), "place": dataclasses.asdict(record.place)}
    with open(folder / f"resilience_state_{rank}.pth", "wb") as file:
        torch.save({"format": _FORMAT, **vars(record), **parts}, file)


def read(folder: Path, rank: int) -> Record | None:
    """Return None for a checkpoint without one, as the stock Trainer's are."""
    if not (path := folder / f"resilience_state_{rank}.pth").is_file():
        return None
    stored = torch.load(path, weights_only=True)
    if stored.pop("format") > _FORMAT:
        raise NewerFormatError(f"A later release of ray-resilience wrote {path}. Upgrade to resume from it.")
    return Record(**stored | {"shape": Shape(**stored["shape"]), "place": Place(**stored["place"])})


def is_another_ranks(path: str, rank: int) -> bool:
    """Every rank reads its own, and rank 0's."""
    return (match := _NAME.fullmatch(path)) is not None and int(match[1]) not in (0, rank)
