"""Merges an event log that was stored as one file a minute. Nothing is deleted, and the run may be live."""

import json

from ray_resilience.events.files import FULL_BYTES, MERGE_EVERY, File
from ray_resilience.events.reader import Record
from ray_resilience.storage import Store


def plan(record: Record) -> dict[File, list[str]]:
    """Return the merged files that are worth writing, with their encoded events."""
    groups: list[tuple[File, list[str]]] = []
    size = 0
    for file, events in record.by_file.items():
        if file.first != file.last:
            continue
        encoded = [json.dumps(event) for event in events]
        added = sum(map(len, encoded))
        last = groups[-1][0] if groups else None
        if last and (last.launch, last.last + 1) == (file.launch, file.first) and size + added < FULL_BYTES:
            groups[-1] = last._replace(last=file.last), groups[-1][1]
        else:
            groups.append((file, []))
            size = 0
        groups[-1][1].extend(encoded)
        size += added
    # A shorter group may be a live writer's, whose own merged file would overlap it.
    return {file: encoded for file, encoded in groups if file.last - file.first > MERGE_EVERY}


def merge(store: Store, record: Record) -> None:
    for file, encoded in plan(record).items():
        store.write(file.path, file.content(encoded))
