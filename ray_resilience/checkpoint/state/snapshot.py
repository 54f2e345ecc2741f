"""Copies the state into reused host memory. This is the only part of a save for which training waits."""

import contextlib
import mmap
import pickle
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch
from torch.distributed.tensor import DTensor, Shard

from ray_resilience._compat import torch_checkpoint
from ray_resilience.checkpoint.state.entries import Entry, Path, key_of, map_tensors
from ray_resilience.errors import ConfigError, explain

REFERENCE = "__tensor__"
"""In an entry's structure, a dict with this key stands for a tensor."""

_OWN_PAGES_FROM_BYTES = 1 << 20
_PORTABLE = 1  # cudaHostRegisterPortable


@dataclass(frozen=True)
class Piece:
    """This rank's part of a tensor of the given ``shape``."""

    data: torch.Tensor
    path: Path
    shape: tuple[int, ...]
    offsets: tuple[int, ...]


@dataclass
class Snapshot:
    """Valid until the next one is taken from the same ``Buffers``."""

    structures: dict[str, bytes] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)
    pieces: dict[str, Piece] = field(default_factory=dict)


def is_plain_tensor(value: Any) -> bool:
    """Sparse, quantised and other special tensors are pickled with the plain values instead."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return isinstance(value, DTensor)
    return value.layout == torch.strided and not value.is_quantized and not value.is_nested


def is_reference(value: Any) -> bool:
    return type(value) is dict and REFERENCE in value


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tied weights."""
    if not tensor.data_ptr():
        return object()  # A wrapper, such as a float8 weight, has no address to tell it by.
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


class Buffers:
    """One copy of the rank's state. The caller must be done with one snapshot before it takes the next."""

    def __init__(self) -> None:
        self._by_key: dict[str, torch.Tensor] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._offsets: dict[Hashable, tuple[int, ...]] = {}

    @torch.inference_mode(False)  # A buffer made in that mode could not be reused outside it.
    @torch.no_grad()
    def snapshot(self, entries: list[Entry]) -> Snapshot:
        snapshot, tensors = Snapshot(), dict[str, tuple[torch.Tensor, Path]]()

        def refer(tensor: torch.Tensor, path: Path) -> dict[str, Any]:
            key = key_of(path)
            if key in tensors or tensor.is_meta:
                raise ConfigError(f"The tensor {key!r} {'has no data' if tensor.is_meta else 'shares its name'}.")
            tensors[key] = tensor, path
            return _reference_to(tensor, key)

        for entry in entries:
            structure = map_tensors(entry.get(), entry.path, is_plain_tensor, refer)
            snapshot.structures[entry.key], snapshot.paths[entry.key] = _pickled(entry, structure), entry.path
        sources = {key: local_part(tensor) for key, (tensor, _) in tensors.items()}
        for key, data in self._copy(sources).items():
            tensor, path = tensors[key]
            if (offsets := self._offsets_of(tensor)) is not None:
                snapshot.pieces[key] = Piece(data, path, tuple(tensor.shape), offsets)
        return snapshot

    def _copy(self, sources: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        first_keys: dict[Hashable, str] = {}
        owners = {key: first_keys.setdefault(identity_of(source), key) for key, source in sources.items()}
        # Free what no longer fits before anything new is allocated.
        self._by_key = {
            key: buffer
            for key, buffer in self._by_key.items()
            if owners.get(key) == key and (buffer.shape, buffer.dtype) == (sources[key].shape, sources[key].dtype)
        }
        on_gpus: dict[torch.device, list[str]] = {}
        for key in first_keys.values():
            source = sources[key]
            if key not in self._by_key:
                self._by_key[key] = _host_buffer_for(source)
            if source.is_cuda:
                on_gpus.setdefault(source.device, []).append(key)
            else:
                self._by_key[key].copy_(source)
        for device, keys in on_gpus.items():
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
            self._streams[device].wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(self._streams[device]):
                for key in keys:
                    self._by_key[key].copy_(sources[key], non_blocking=True)
        # The host waits, rather than the current stream: afterwards work on any stream may change the weights.
        for device in on_gpus:
            self._streams[device].synchronize()
        return {key: self._by_key[owner] for key, owner in owners.items()}

    def _offsets_of(self, tensor: torch.Tensor) -> tuple[int, ...] | None:
        if not isinstance(tensor, DTensor):
            return (0,) * tensor.dim()
        if tensor.device_mesh.get_coordinate() is None:
            return None
        layout = (tensor.shape, tensor.placements, tensor.device_mesh)
        if layout not in self._offsets:
            self._offsets[layout] = torch_checkpoint.shard_offsets(tensor)
        return self._offsets[layout]


def _reference_to(tensor: torch.Tensor, key: str) -> dict[str, Any]:
    reference = {REFERENCE: key, "shape": tuple(tensor.shape), "dtype": str(tensor.dtype), "device": tensor.device.type}
    if isinstance(tensor, DTensor):
        reference["sharded"] = [placement.dim if type(placement) is Shard else None for placement in tensor.placements]
    return reference


def _pickled(entry: Entry, structure: Any) -> bytes:
    try:
        return cloudpickle.dumps(structure, protocol=5)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise ConfigError(
            f"state[{entry.key!r}] cannot be saved ({explain(error)}). "
            "Give it state_dict() and load_state_dict(), or leave it out."
        ) from error


def _host_buffer_for(source: torch.Tensor) -> torch.Tensor:
    size = source.numel() * source.element_size()
    if not source.is_cuda or size < _OWN_PAGES_FROM_BYTES:
        return torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=source.is_cuda)
    # torch's own pinned allocator rounds up to a power of two, which can double the memory.
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    pages.madvise(mmap.MADV_DONTFORK)  # A forked loader worker would get its own copy of pinned pages at once.
    buffer = torch.frombuffer(pages, dtype=source.dtype).view(source.shape)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, _PORTABLE))
    weakref.finalize(buffer, _unpin, buffer.data_ptr(), pages).atexit = False
    return buffer


def _unpin(address: int, _pages_kept_mapped_until_now: mmap.mmap) -> None:
    with contextlib.suppress(RuntimeError):
        torch.cuda.cudart().cudaHostUnregister(address)
