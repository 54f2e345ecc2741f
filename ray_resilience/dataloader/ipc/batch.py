"""A batch on its way from a worker. Large arrays go in nameless files, which no kill can leave behind."""

import contextlib
import io
import os
import pickle
from dataclasses import dataclass, field
from typing import Any, Literal

import cloudpickle
import numpy
import torch

from ray_resilience._compat import libc
from ray_resilience.dataloader.ipc import tensors

SHARED_MEMORY = "/dev/shm"
_OWN_FILE_FROM_BYTES = 1 << 16
_MOST_FILES = 16
_ALIGNMENT = 64
# NCCL and Ray need /dev/shm too, and fail badly without it.
_LEAVE_FREE = 0.25
_LEAVE_FREE_AT_MOST_BYTES = 1 << 30

Shortage = Literal["shared memory", "descriptors"]


@dataclass
class SerializedBatch:
    """``spans`` has the file, start and size of each array that is not inside ``pickled``."""

    pickled: bytes = b""
    sizes: list[int] = field(default_factory=list)
    spans: list[tuple[int, int, int]] = field(default_factory=list)
    shortages: set[Shortage] = field(default_factory=set)
    modules: list[str] = field(default_factory=list)


class BatchSerializer:
    """In a worker."""

    def __init__(self, classes: list[type]) -> None:
        self._class_numbers = {id(kind): number for number, kind in enumerate(classes)}
        self._collated: dict[int, tuple[int, torch.UntypedStorage]] = {}
        self._batch, self._descriptors = SerializedBatch(), list[int]()

    def allocate(self, size: int) -> torch.UntypedStorage:
        """Give ``default_collate`` memory that can be sent without another copy."""
        if (
            size >= _OWN_FILE_FROM_BYTES
            and len(self._collated) < _MOST_FILES
            and (file := self._new_file(size)) is not None
        ):
            try:
                storage = map_file(file, size).untyped_storage()
                self._collated[storage.data_ptr()] = file, storage
                return storage
            except RuntimeError:
                os.close(file)
        return torch.UntypedStorage(size)

    def serialize(self, message: Any) -> tuple[SerializedBatch, list[int]]:
        stream = io.BytesIO()
        _Pickler(stream, self._set_aside, self._class_numbers).dump(message)
        packed, self._batch.pickled = (self._batch, self._descriptors), stream.getvalue()
        self._batch, self._descriptors = SerializedBatch(), []
        while self._collated:
            os.close(self._collated.popitem()[1][0])
        return packed

    def _set_aside(self, buffer: pickle.PickleBuffer) -> bool:
        """Return True to have the bytes go inside the pickle after all."""
        data, batch = buffer.raw(), self._batch
        if data.nbytes < _OWN_FILE_FROM_BYTES:
            return True
        if (collated := self._collated.pop(numpy.frombuffer(data, numpy.uint8).ctypes.data, None)) is not None:
            return self._add_file(collated[0], collated[1].nbytes(), data.nbytes)
        # A file each, so that keeping one tensor of a batch does not keep them all. Beyond a point they share one.
        shares_a_file = len(batch.sizes) >= _MOST_FILES
        file = self._descriptors[-1] if shares_a_file else self._new_file(data.nbytes)
        if file is None:
            return True
        start = batch.sizes[-1] + -batch.sizes[-1] % _ALIGNMENT if shares_a_file else 0
        try:
            done = 0
            while done < data.nbytes:
                done += os.pwrite(file, data[done:], start + done)
        except OSError:
            batch.shortages.add("shared memory")
            if not shares_a_file:
                os.close(file)
            return True
        if not shares_a_file:
            return self._add_file(file, data.nbytes, data.nbytes)
        batch.sizes[-1] = start + data.nbytes
        batch.spans.append((len(batch.sizes) - 1, start, data.nbytes))
        return False

    def _add_file(self, file: int, file_size: int, used: int) -> bool:
        self._batch.spans.append((len(self._descriptors), 0, used))
        self._batch.sizes.append(file_size)
        self._descriptors.append(file)
        return False

    def _new_file(self, size: int) -> int | None:
        file = _file_in_shared_memory(size)
        if file is None:
            try:
                file = libc.memfd_create("batch")  # Counts as the container's ordinary memory.
            except OSError:
                self._batch.shortages.add("descriptors")
                return None
            os.ftruncate(file, size)
            self._batch.shortages.add("shared memory")
        return file


def _file_in_shared_memory(size: int) -> int | None:
    with contextlib.suppress(OSError):
        room = os.statvfs(SHARED_MEMORY)
        reserve = min(room.f_blocks * room.f_frsize * _LEAVE_FREE, _LEAVE_FREE_AT_MOST_BYTES)
        if room.f_bavail * room.f_frsize - size >= reserve:
            file = os.open(SHARED_MEMORY, os.O_TMPFILE | os.O_RDWR | os.O_CLOEXEC, 0o600)
            try:
                os.posix_fallocate(file, 0, size)  # Now, as an error, rather than later as SIGBUS.
                return file
            except OSError:
                os.close(file)
    return None


def map_file(descriptor: int, size: int) -> torch.Tensor:
    """Unlike ``mmap.mmap``, this keeps no descriptor open, however many batches the user holds on to."""
    return torch.from_file(f"/proc/self/fd/{descriptor}", shared=True, size=size, dtype=torch.uint8, device="cpu")


def deserialize(batch: SerializedBatch, files: list[torch.Tensor], classes: list[type]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_ours = (module, name) == (__name__, _class_numbered.__name__)
            return classes.__getitem__ if is_ours else super().find_class(module, name)

    buffers = [files[file].numpy()[start : start + size] for file, start, size in batch.spans]
    return Unpickler(io.BytesIO(batch.pickled), buffers=buffers).load()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any, set_aside: Any, class_numbers: dict[int, int]) -> None:
        super().__init__(file, protocol=5, buffer_callback=set_aside)
        self._class_numbers = class_numbers

    def reducer_override(self, value: Any) -> Any:
        if tensors.is_ordinary(value):
            is_small_view = value.nbytes * 2 < value.untyped_storage().nbytes()
            return tensors.reduce_tensor(value.clone() if is_small_view else value)
        if isinstance(value, torch.UntypedStorage):
            return tensors.reduce_storage(value)
        if id(value) in self._class_numbers:
            # Sent back by value, a class of the driver's script would overwrite its original's methods.
            return _class_numbered, (self._class_numbers[id(value)],)
        return super().reducer_override(value)


def _class_numbered(number: int) -> type:
    raise pickle.UnpicklingError(f"Only deserialize() knows class {number}.")
