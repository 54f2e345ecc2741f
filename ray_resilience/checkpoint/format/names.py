"""A checkpoint's folder name, which also gives its place in the run's history."""

import re
from dataclasses import dataclass

_NAME = re.compile(r"checkpoint_(\d+)_(\d+)-(\d+)-(\d+)", re.ASCII)


@dataclass(frozen=True, order=True)
class Position:
    """Sorts by when a save was made. Steps do not: they go back after a fall-back to an earlier checkpoint."""

    launch: int
    attempt: int
    save: int
    step: int

    @property
    def name(self) -> str:
        return f"checkpoint_{self.step:06d}_{self.launch}-{self.attempt}-{self.save}"


def is_ours(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def position_of(name: str) -> Position:
    match = _NAME.fullmatch(name)
    if match is None:
        raise ValueError(f"{name!r} is not the name of a checkpoint of this library")
    step, launch, attempt, save = map(int, match.groups())
    return Position(launch, attempt, save, step)
