"""The library's errors. Each carries only its message, so all of them survive pickling."""

import math
import numbers
from collections.abc import Iterable
from itertools import groupby
from typing import Any

_LONGEST_TIMEOUT_S = 365 * 24 * 3600


class ResilienceError(RuntimeError):
    """The base of every error that this library raises."""


class ConfigError(ResilienceError, ValueError):
    """A setting or an argument cannot work."""


class AgreementError(ResilienceError):
    """The ranks did not make the same call, or did not end with the same result."""


class WorkerLostError(ResilienceError):
    """A worker died or stopped answering while it had work to do."""


class PlacementError(ResilienceError):
    """The workers cannot be put on the allowed GPUs."""


class HangError(ResilienceError):
    """Ranks wait for one that will not come, or that has taken too long."""


class LoaderError(ResilienceError):
    """A DataLoader's worker could not start, or has died."""


class StorageError(ResilienceError):
    """The run's storage refused us, or stayed unreachable past ``storage_timeout_s``."""


class DeletionRefusedError(StorageError):
    """The credentials may write but not delete."""


class RunInUseError(ResilienceError):
    """Another driver is training under this run's name."""


class CheckpointError(ResilienceError):
    """A checkpoint could not be saved or restored."""


class DamagedCheckpointError(CheckpointError):
    """A copy of a checkpoint does not match its manifest, or the manifest itself is unsound."""


class DiskTimeoutError(CheckpointError):
    """A node's ``local_dir`` has stopped answering."""


class NewerFormatError(CheckpointError):
    """A later release of this library wrote the data."""


def check_seconds(field: str, value: Any) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not 0 < float(value) <= _LONGEST_TIMEOUT_S:
        raise ConfigError(
            f"{field} must be a number of seconds, above 0 and at most a year, not {value!r}. For example: {field}=1800"
        )


def name_ranks(ranks: Iterable[int], most: int = 8) -> str:
    """Return "rank 3" or "ranks 0-2, 7", cut short after ``most`` spans."""
    ordered = sorted(set(ranks))
    spans = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        span = [rank for _, rank in pairs]
        spans.append(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}")
    text = ", ".join(spans[:most]) + (f", ... ({len(ordered)} in all)" if len(spans) > most else "")
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def explain(error: BaseException) -> str:
    """Return an error as one phrase: our own message, or another library's with its type."""
    return str(error) if isinstance(error, ResilienceError) else f"{type(error).__name__}: {error}"
