"""What saving and loading state need of torch's private names.

We write the file format of ``torch.distributed.checkpoint`` ourselves, and read it with its own reader.
"""

import contextlib
import functools
import io
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor as ShardedTensor
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, filesystem, metadata as dcp
from torch.distributed.tensor import DTensor, Replicate, Shard

METADATA_FILE = ".metadata"

# Newer torch pickles a sixth, the strides, on which older torch fails. All of them read five.
_TENSOR_PROPERTIES = 5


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


def save_without_crc32(value: Any, file: IO[bytes], pickle_module: ModuleType = pickle) -> None:
    """``torch.save`` without zip's checksum, which is slow, and redundant beside the manifest's.

    ``set_crc32_options`` is no way to that: before torch 2.12 it would reach the user's own ``torch.save``.
    """
    if can_skip_crc32():
        _save_without_crc32(value, file, pickle_module)
    else:
        torch.save(value, file, pickle_module=pickle_module)


@functools.cache
def can_skip_crc32() -> bool:
    try:
        _save_without_crc32(None, io.BytesIO(), pickle)
    except (AttributeError, TypeError):
        return False
    return True


def _save_without_crc32(value: Any, file: IO[bytes], pickle_module: ModuleType) -> None:
    archive = torch._C.PyTorchFileWriter(file, False, torch.serialization._get_storage_alignment())
    try:
        torch.serialization._save(value, archive, pickle_module, torch.serialization.DEFAULT_PROTOCOL, False)
    finally:
        archive.write_end_of_file()
        file.flush()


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
    with (folder / METADATA_FILE).open("wb") as file:
        _MetadataPickler(file, protocol=4).dump(metadata)


class _MetadataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is dcp.TensorProperties:
            return dcp.TensorProperties, (), value.__getstate__()[:_TENSOR_PROPERTIES]
        return NotImplemented


class _MetadataUnpickler(pickle.Unpickler):
    """Earlier releases stored as many tensor properties as their torch had."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return _KnownProperties if found is dcp.TensorProperties else found


class _KnownProperties(dcp.TensorProperties):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[:_TENSOR_PROPERTIES])


class Reader:
    """Reads this rank's part of each tensor, whatever the sharding was at the save. Uses no collective."""

    def __init__(self, folder: Path) -> None:
        self._reader = FileSystemReader(folder)
        self._metadata = _MetadataUnpickler(io.BytesIO((folder / METADATA_FILE).read_bytes())).load()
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
        with _without_deprecation_warnings():
            self._planner.set_up_planner(targets, self._metadata)
            self._plan = self._planner.create_local_plan()
        return {self._metadata.storage_data[item.storage_index].relative_path for item in self._plan.items}

    def read(self) -> None:
        self._reader.read_data(self._plan, self._planner).wait()


def shard_offsets(tensor: DTensor) -> tuple[int, ...]:
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets)


def has_one_block_per_rank(tensor: DTensor) -> bool:
    """False for partial sums, and for strided shards other than those of FSDP2 over tensor parallelism."""
    placements: tuple[Any, ...] = tensor.placements
    if all(type(placement) in (Shard, Replicate) for placement in placements):
        return True
    for position, placement in enumerate(placements):
        if type(placement).__name__ == "_StridedShard":
            split = 1
            for later in range(position + 1, len(placements)):
                if getattr(placements[later], "dim", None) == placement.dim:
                    split *= tensor.device_mesh.size(later)
            if split != placement.split_factor and tensor.device_mesh.size(position) > 1:
                return False
        elif not isinstance(placement, Shard | Replicate):
            return False
    return True


def as_subclass(cls: type[torch.Tensor], data: torch.Tensor) -> torch.Tensor:
    """Unlike ``Tensor.as_subclass``, this gives a leaf."""
    return torch.Tensor._make_subclass(cls, data.detach(), data.requires_grad)


def as_base_class(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor._make_subclass(torch.Tensor, tensor.detach())


def bytes_in(storage: Any) -> torch.Tensor:
    untyped = storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage
    return torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)


def storage_of(data: torch.Tensor, dtype: torch.dtype | None) -> Any:
    untyped = data.untyped_storage()
    return untyped if dtype is None else torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def relocating(module: str, name: str, place: Callable[[torch.device], torch.device]) -> Callable[..., Any] | None:
    """Stand in for a function by which torch's own pickles put a tensor on the device that it was saved from."""

    def move(storage: Any, location: str) -> Any:
        device = place(torch.device(location))
        return storage if device.type == "cpu" else storage.to(device=device)

    def load_storage(data: bytes) -> Any:
        return torch.load(io.BytesIO(data), map_location=move, weights_only=False)

    def rebuild_wrapper(*arguments: Any) -> Any:
        return torch._utils._rebuild_wrapper_subclass(
            *(place(argument) if isinstance(argument, torch.device) else argument for argument in arguments)
        )

    return {
        ("torch.storage", "_load_from_bytes"): load_storage,
        ("torch._utils", "_rebuild_wrapper_subclass"): rebuild_wrapper,
    }.get((module, name))


def release_unpickled_sparse_tensors() -> None:
    """torch keeps each in a list until the next ``torch.load`` ends."""
    getattr(torch._utils, "_validate_loaded_sparse_tensors", lambda: None)()


def is_fsdp1_optimizer(subject: Any) -> bool:
    """Whether it steps FSDP1's shards: flat parameters, or views of them under ``use_orig_params``."""
    groups = subject.param_groups if isinstance(subject, torch.optim.Optimizer) else ()
    marks = (vars(parameter) for group in groups for parameter in group["params"])
    return any(mark.get("_is_flat_param") or mark.get("_fsdp_flattened") for mark in marks if mark)


def module_accessors(module: torch.nn.Module) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    module = unwrapped(module)

    def get() -> Any:
        with _sharded_fsdp1_state(module):
            return module.state_dict()

    def put(state: Any) -> None:
        with _sharded_fsdp1_state(module):
            module.load_state_dict(state)

    return get, put


@contextlib.contextmanager
def _sharded_fsdp1_state(module: torch.nn.Module) -> Iterator[None]:
    """By default FSDP1's ``state_dict()`` puts the whole model on every GPU, or leaves all but rank 0 with nothing."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    units = [] if fsdp is None else _fsdp1_units(module, fsdp.FullyShardedDataParallel)
    if fsdp is None or not units or units[0]._state_dict_type != fsdp.StateDictType.FULL_STATE_DICT:
        yield
        return
    flat = [unit._flat_param for unit in units if unit._flat_param is not None]
    # torch cannot shard a 0-d parameter.
    can_shard = all(len(shape) for parameter in flat for shape in parameter._shapes) and all(
        unit.sharding_strategy != fsdp.ShardingStrategy.NO_SHARD for unit in units
    )
    kind = fsdp.StateDictType.SHARDED_STATE_DICT if can_shard else fsdp.StateDictType.FULL_STATE_DICT
    with _without_deprecation_warnings(), fsdp.FullyShardedDataParallel.state_dict_type(module, kind):
        yield


@contextlib.contextmanager
def _without_deprecation_warnings() -> Iterator[None]:
    """They are about FSDP1's ShardedTensor, which the user has not asked for."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning)
        warnings.filterwarnings("ignore", "`_get_pg_default_device`|Multiple backends are registered")
        yield


def _fsdp1_units(module: torch.nn.Module, unit_class: type) -> list[Any]:
    """Several times quicker than ``module.modules()``, which every save would pay for."""
    modules, seen = [module], {id(module)}
    for parent in modules:
        for child in parent._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return [found for found in modules if isinstance(found, unit_class)]


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Take off DDP and ``torch.compile``, so that the stored keys are those of the plain model."""
    while True:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        else:
            return module
