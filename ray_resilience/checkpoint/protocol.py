"""The topics on which a worker's ``Session`` and the controller's ``CheckpointService`` talk."""

import enum
from dataclasses import dataclass

from ray_resilience.checkpoint.node.disk import Disk

# The ones that users can get wrong read as what they called, because they appear in errors.
OPEN = "checkpoint.open"
COMMIT = "checkpoint.commit"
ROOM = "checkpoint.room"
RAISING = "checkpoint.raising"
DISK_STALLED = "checkpoint.disk_stalled"
FLUSH = "checkpoint.flush"
WAIT = "checkpoint.wait"
FOREIGN = "checkpoint.foreign"
ASSIGN = "Checkpointer.save()"
NEWEST = "Checkpointer.latest() or restore()"
FIND = "looking up a checkpoint"
FETCH = "fetching a checkpoint"


@dataclass(frozen=True)
class Opened:
    """The answer to ``OPEN``."""

    launch: int
    attempt: int
    disk: Disk


class Stage(enum.IntEnum):
    NOT_BEGUN = 0
    IN_TRAINING_THREAD = 1
    HANDED_OVER = 2


@dataclass(frozen=True)
class Progress:
    """How far one rank is with a save."""

    stage: Stage
    bytes_written: int = 0


@dataclass(frozen=True)
class FetchRequest:
    """What one rank wants of a checkpoint. For ``placeholders`` an empty file will do."""

    name: str
    files: frozenset[str]
    placeholders: frozenset[str] = frozenset()
