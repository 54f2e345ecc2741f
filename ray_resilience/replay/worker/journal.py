"""Keeps a rank's fingerprints in a file on its node, which outlives the process. Nothing is sent per step."""

import os
import struct
from collections import defaultdict
from pathlib import Path

import xxhash

from ray_resilience.replay.protocol import Fingerprint

STEPS_PER_SAVE = 4096
# A resume can fall back past a save or two that the store never got.
_SAVES = 4
_PREFIX = ".fingerprints-"
_RECORD = struct.Struct("<QIQQ4IB")


def key_of(save: str, world_size: int) -> int:
    """With another number of workers there is nothing to compare."""
    return xxhash.xxh3_64_intdigest(f"{save} {world_size}".encode())


class Journal:
    """The file has a region for each of the last few saves, and each record names its save."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._path = folder / f"{_PREFIX}{rank}"
        self._descriptor: int | None = None
        self._key, self._region = 0, -1

    def write(self, key: int, fingerprint: Fingerprint) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
        if key != self._key:
            self._key, self._region = key, (self._region + 1) % _SAVES
        place = self._region * STEPS_PER_SAVE + fingerprint.index
        os.pwrite(self._descriptor, _RECORD.pack(key, *fingerprint), place * _RECORD.size)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def read(folder: Path, key: int) -> dict[int, list[Fingerprint]]:
    """Return, in order, those after that save, of each rank that has run on this node."""
    found: dict[int, dict[int, Fingerprint]] = defaultdict(dict)
    for path in folder.glob(f"{_PREFIX}*"):
        content = path.read_bytes()
        for own_key, *fields in _RECORD.iter_unpack(content[: len(content) - len(content) % _RECORD.size]):
            if own_key == key:
                found[int(path.name.removeprefix(_PREFIX))].setdefault(fields[0], Fingerprint(*fields))
    return {rank: sorted(each.values()) for rank, each in found.items()}
