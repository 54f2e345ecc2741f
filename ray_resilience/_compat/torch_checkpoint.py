"""The file format of ``torch.distributed.checkpoint``, which we write ourselves and read with its own reader."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, filesystem
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.tensor import DTensor

METADATA_FILE = ".metadata"


@dataclass(frozen=True)
class Placed:
    """Where the ``torch.save`` of one item lies. ``shape`` is None for a value that is not a tensor."""

    key: str
    path: tuple[str | int, ...]
    file: str
    start: int
    length: int
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] | None = None
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()


def write_metadata(folder: Path, items: Iterable[Placed]) -> None:
    described: dict[str, Any] = {}
    locations, paths = {}, {}
    # Tensors first: a key may be a plain value on rank 0 and a tensor on another rank.
    for item in sorted(items, key=lambda item: item.shape is None):
        if item.shape is None and item.key in described:
            continue
        paths[item.key] = item.path
        if item.shape is None or item.dtype is None:
            described[item.key] = dcp.BytesStorageMetadata()
            index = dcp.MetadataIndex(item.key)
        else:
            if item.key not in described:
                properties = dcp.TensorProperties(dtype=item.dtype)
                described[item.key] = dcp.TensorStorageMetadata(properties, torch.Size(item.shape), [])
            chunks = described[item.key].chunks
            index = dcp.MetadataIndex(item.key, item.offsets, len(chunks))
            chunks.append(dcp.ChunkStorageMetadata(torch.Size(item.offsets), torch.Size(item.sizes)))
        locations[index] = filesystem._StorageInfo(item.file, item.start, item.length)
    metadata = dcp.Metadata(described, paths, locations, dcp.StorageMeta(), filesystem.CURRENT_DCP_VERSION)
    (folder / METADATA_FILE).write_bytes(pickle.dumps(metadata))


class Reader:
    """Reads this rank's part of each tensor, whatever the sharding was at the save. Uses no collective."""

    def __init__(self, folder: Path) -> None:
        self._reader = FileSystemReader(folder)
        self._metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._metadata, is_coordinator=False)
        self._planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)

    def has(self, key: str) -> bool:
        return key in self._metadata.state_dict_metadata

    def keys(self) -> list[str]:
        return list(self._metadata.state_dict_metadata)

    def bytes_of(self, key: str) -> frozenset[tuple[str, int]]:
        """Identify a tensor's stored bytes. Tensors with equal content share them."""
        chunks = getattr(self._metadata.state_dict_metadata[key], "chunks", [])
        places = (self._metadata.storage_data[dcp.MetadataIndex(key, chunk.offsets)] for chunk in chunks)
        return frozenset((place.relative_path, place.offset) for place in places)

    def plan(self, targets: dict[str, torch.Tensor]) -> set[str]:
        """Prepare to fill the targets in place. Return the files that this needs."""
        self._planner.set_up_planner(targets, self._metadata)
        self._plan = self._planner.create_local_plan()
        return {self._metadata.storage_data[item.storage_index].relative_path for item in self._plan.items}

    def read(self) -> None:
        self._reader.read_data(self._plan, self._planner).wait()


def shard_offsets(tensor: DTensor) -> tuple[int, ...]:
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets)


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Take off DDP and ``torch.compile``, so that the stored keys are those of the plain model."""
    while True:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        else:
            return module
