"""Writes a snapshot in the format of ``torch.distributed.checkpoint``. Runs in the background on every rank."""

import contextlib
import pickle
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
import torch
import xxhash

from ray_resilience._compat.torch_checkpoint import Placed
from ray_resilience.checkpoint.control.writers import Offer, Orders, Summary
from ray_resilience.checkpoint.state import entries
from ray_resilience.checkpoint.state.snapshot import Snapshot, is_reference

# Several files can be uploaded at once, and a restore fetches only those that it needs.
_FILE_BYTES = 128 << 20


def structure_file(rank: int) -> str:
    return f"structure-{rank}.pkl"


def offer_of(snapshot: Snapshot) -> Offer:
    digests: dict[int, bytes] = {}
    pieces = {}
    for key, piece in snapshot.pieces.items():
        data = piece.data
        if id(data) not in digests:
            digests[id(data)] = xxhash.xxh3_128_digest(
                data.reshape(-1).view(torch.uint8).numpy().data if data.numel() else b""
            )
        pieces[key] = Summary(digests[id(data)], str(data.dtype), piece.shape, piece.offsets, tuple(data.shape))
    return Offer(pieces, {key: xxhash.xxh3_128_digest(pickled) for key, pickled in snapshot.structures.items()})


def write(snapshot: Snapshot, orders: Orders, folder: Path, rank: int) -> list[Placed]:
    # This setting belongs to the calling thread. The manifest's checksums make zip's own, which is slow, redundant.
    torch.serialization.set_crc32_options(False)
    placed = []
    with contextlib.closing(_Files(folder, rank)) as files:
        for duty in orders.duties:
            piece = snapshot.pieces[duty.source]
            place = files.add(duty.source, piece.data)
            path = snapshot.pieces[duty.key].path if duty.key in snapshot.pieces else (duty.key,)
            placed.append(
                Placed(duty.key, path, *place, piece.data.dtype, duty.shape, duty.offsets, tuple(piece.data.shape))
            )
        if rank == 0:
            for key, pickled in snapshot.structures.items():
                for path, value in _plain_leaves(pickle.loads(pickled), snapshot.paths[key]):
                    placed.append(Placed(entries.key_of(path), path, *files.add(path, value)))
    structures: dict[str | None, Any] = {key: snapshot.structures[key] for key in orders.structures}
    structures[None] = orders.differing
    (folder / structure_file(rank)).write_bytes(pickle.dumps(structures, protocol=5))
    return placed


class _Files:
    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._open: BinaryIO | None = None
        self._count = 0
        self._written: dict[Hashable, tuple[str, int, int]] = {}

    def add(self, label: Hashable, value: Any) -> tuple[str, int, int]:
        """Append a value unless its label has been written. Return its file, start and length."""
        if label not in self._written:
            if self._open is None or self._open.tell() >= _FILE_BYTES:
                self.close()
                self._open = (self._folder / f"__{self._rank}_{self._count}.distcp").open("wb")
                self._count += 1
            start = self._open.tell()
            torch.save(value, self._open, pickle_module=pickle if isinstance(value, torch.Tensor) else cloudpickle)
            self._written[label] = Path(self._open.name).name, start, self._open.tell() - start
        return self._written[label]

    def close(self) -> None:
        if self._open is not None:
            self._open.close()


def _plain_leaves(value: Any, path: entries.Path) -> Iterator[tuple[entries.Path, Any]]:
    """Yield the values other than tensors as torch's own loader will ask for them. Our restore does not read them."""
    if is_reference(value):
        return
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _plain_leaves(item, (*path, str(name)))
    elif isinstance(value, list | tuple) and _holds_a_dict(value):
        for index, item in enumerate(value):
            yield from _plain_leaves(item, (*path, index))
    else:
        yield path, value


def _holds_a_dict(items: list[Any] | tuple[Any, ...]) -> bool:
    return any(isinstance(item, dict) or (isinstance(item, list | tuple) and _holds_a_dict(item)) for item in items)
