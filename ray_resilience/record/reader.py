"""Reads a run's record, which may be cut short, damaged, or from anywhere."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from ray_resilience.errors import NewerFormatError
from ray_resilience.record.writer import FOLDER, FORMAT_VERSION, Event
from ray_resilience.storage import Store
from ray_resilience.threads import map_in_parallel

_MAX_FILE_BYTES = 256 << 20
_FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("attempt", "rank", "step", "bytes"), int),
    **dict.fromkeys(("kind", "text", "name", "outcome"), str),
    **dict.fromkeys(("time", "seconds"), int | float),
    **dict.fromkeys(("culprits", "workers"), list),
}


@dataclass
class Record:
    """``launches`` holds each driver's events in order of time."""

    launches: list[list[Event]] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)


def read(store: Store) -> Record:
    record, launches = Record(), dict[str, list[Event]]()
    paths = sorted(path for path in store.files(FOLDER) if path.endswith(".json"))
    contents = map_in_parallel(lambda path: store.read(f"{FOLDER}/{path}", _MAX_FILE_BYTES), paths, width=16)
    for path, content in zip(paths, contents, strict=True):
        try:
            events = _events_in(content)
        except (ValueError, KeyError, TypeError, RecursionError):
            record.unreadable.append(path)
        else:
            launches.setdefault(path.partition("/")[0], []).extend(events)
    record.launches = [sorted(events, key=lambda event: event["time"]) for events in launches.values() if events]
    return record


def _events_in(content: bytes) -> list[Event]:
    parsed = json.loads(content)
    if parsed["format_version"] > FORMAT_VERSION:
        raise NewerFormatError(f"The record has format version {parsed['format_version']}. Upgrade ray-resilience.")
    for event in parsed["events"]:
        is_typed = all(isinstance(event[key], kind) for key, kind in _FIELD_TYPES.items() if key in event)
        if not (is_typed and event["kind"] and event["attempt"] and 0 < event["time"] < 1e11):
            raise ValueError("an event is malformed")
        if not math.isfinite(event.get("seconds", 0)) or not all(
            isinstance(item, dict) for item in event.get("workers", ())
        ):
            raise ValueError("an event is malformed")
    return list(parsed["events"])
