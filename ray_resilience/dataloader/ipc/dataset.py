"""Sends the dataset and its functions to the workers, as nearly as pickling can do what a fork would."""

import ctypes
import functools
import io
import math
import mmap
import os
import pickle
import types
import weakref
from collections.abc import Iterator, Mapping
from multiprocessing import context as multiprocessing_context
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import numpy
import torch

from ray_resilience._compat import libc, python_locks
from ray_resilience._compat.ray import client as ray_client
from ray_resilience._compat.torch import loader as torch_loader
from ray_resilience.dataloader.ipc import tensors
from ray_resilience.errors import LoaderError, explain

_SHARED_FROM_BYTES = 1 << 16
_ALIGNMENT = 64
_inherited: list[int] = []


class SerializedDataset:
    """Pickled once for all workers of an iterator. They share its arrays, copy on write, as after a fork.

    Attributes:
        descriptors: The file with the pickle and the arrays, then those that the objects refer to.
        classes: The classes that it mentions, so that a batch can refer to them by number.
    """

    def __init__(self, parts: Mapping[str, Any], at_most_bytes: float = math.inf) -> None:
        self._at_most_bytes = at_most_bytes
        self.descriptors = [libc.memfd_create("dataset")]
        weakref.finalize(self, os.close, self.descriptors[0])
        self.spans: list[tuple[int, int]] = []
        with open(self.descriptors[0], "wb", closefd=False) as self._file:
            try:
                pickled, pickler = _dump(parts, self.descriptors, self._set_aside)
            except LoaderError:
                raise
            except Exception as error:
                raise LoaderError(_name_the_culprit(parts, error)) from error
            self._append(memoryview(pickled))
        self.classes, self.modules = pickler.classes, pickler.modules

    def _set_aside(self, buffer: pickle.PickleBuffer) -> bool:
        if (is_small := buffer.raw().nbytes < _SHARED_FROM_BYTES) is False:
            self._append(buffer.raw())
        return is_small

    def _append(self, data: memoryview) -> None:
        if self._file.tell() + data.nbytes > self._at_most_bytes:
            raise LoaderError(f"Its dataset has over {self._at_most_bytes / 2**20:.0f} MiB, which would be copied.")
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        self.spans.append((self._file.tell(), data.nbytes))
        self._file.write(data)


def load(descriptors: list[int], spans: list[tuple[int, int]]) -> tuple[dict[str, Any], list[type]]:
    """In a worker: return the parts and the classes."""
    _inherited[:] = descriptors
    memory = memoryview(mmap.mmap(descriptors[0], 0, access=mmap.ACCESS_COPY))
    *buffers, pickled = (memory[start : start + size] for start, size in spans)
    unpickler = pickle.Unpickler(io.BytesIO(pickled), buffers=buffers)
    return unpickler.load(), unpickler.load()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any, buffer_callback: Any) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self.classes: list[type] = []
        self.modules: dict[str, None] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            self.modules[value.__name__ if isinstance(value, types.ModuleType) else str(value.__module__)] = None
            self.classes += [value] if isinstance(value, type) else []
        elif isinstance(value, torch.Tensor) and value.device.type not in ("cpu", "meta"):
            raise pickle.PicklingError(f"it is on {value.device}, where every worker would make a copy")
        elif isinstance(value, torch.Tensor) and not torch_loader.is_in_shared_memory(value):
            return tensors.reduce_tensor(value) if tensors.is_ordinary(value) else NotImplemented
        elif isinstance(value, torch.UntypedStorage) and not torch_loader.is_in_shared_memory(value):
            return tensors.reduce_storage(value)
        elif isinstance(value, numpy.ndarray):
            return _reduce_mapped_array(value)
        elif python_locks.is_only_for_forks(value):
            raise pickle.PicklingError("a SemLock of the fork context reaches only forked processes")
        elif ray_client.is_reference(value):
            return ray_client.reduce_reference(value)
        elif torch_loader.crosses_processes(value):
            return ForkingPickler(io.BytesIO()).dispatch_table[type(value)](value)
        return super().reducer_override(value)


class _Spawning:
    """What multiprocessing's own objects expect to find while a process is being started."""

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors

    def duplicate_for_child(self, descriptor: int) -> int:
        self._descriptors.append(descriptor)
        return len(self._descriptors) - 1

    class DupFd:
        def __init__(self, index: int) -> None:
            self._index = index

        def detach(self) -> int:
            return _inherited[self._index]


def _dump(value: Any, descriptors: list[int], set_aside: Any) -> tuple[bytes, _Pickler]:
    stream = io.BytesIO()
    pickler = _Pickler(stream, set_aside)
    multiprocessing_context.set_spawning_popen(_Spawning(descriptors))  # type: ignore[arg-type]
    try:
        pickler.dump(value)
        pickler.dump(list(pickler.classes))
    finally:
        multiprocessing_context.set_spawning_popen(None)
    return stream.getvalue(), pickler


def _reduce_mapped_array(array: numpy.ndarray[Any, Any]) -> Any:
    """Send a view of shared memory or of a mapped file by reference. Pickle would copy it, and cut the link."""
    root: Any = array
    while isinstance(root.base, numpy.ndarray):
        root = root.base
    owner = root.base.obj if isinstance(root.base, memoryview) else root.base
    if isinstance(owner, torch.Tensor) and torch_loader.is_in_shared_memory(owner):
        start = array.ctypes.data - owner.untyped_storage().data_ptr()
        return _view_of, (owner, (array.shape, array.dtype, start, array.strides))
    if isinstance(owner, ctypes.Array) and torch_loader.crosses_processes(owner):
        return _view_of, (owner, (array.shape, array.dtype, array.ctypes.data - ctypes.addressof(owner), array.strides))
    is_mapped = isinstance(root, numpy.memmap) and isinstance(root.base, mmap.mmap) and root.mode != "c"
    if not is_mapped or not root.filename or not os.path.exists(root.filename) or not array.size:
        return NotImplemented
    start = array.ctypes.data - root.ctypes.data
    mode = "r" if root.mode == "r" else "r+"
    return _mapped_array, (
        os.fspath(root.filename),
        mode,
        root.offset,
        root.nbytes,
        (array.shape, array.dtype, start, array.strides),
    )


def _mapped_array(path: str, mode: Any, offset: int, size: int, layout: Any) -> numpy.ndarray[Any, Any]:
    return _view_of(numpy.memmap(path, numpy.uint8, mode, offset, size), layout)


def _view_of(owner: Any, layout: Any) -> numpy.ndarray[Any, Any]:
    shape, dtype, start, strides = layout
    memory = tensors.bytes_of(owner.untyped_storage()) if isinstance(owner, torch.Tensor) else owner
    return numpy.ndarray(shape, dtype, memory, start, strides)


def _name_the_culprit(parts: Mapping[str, Any], error: Exception) -> str:
    def fails(value: Any) -> bool:
        try:
            _dump(value, [], lambda _: False)
        except Exception:
            return True
        return False

    path, culprit, seen = "", parts, set[int]()
    members: Iterator[tuple[str, Any]] = iter(parts.items())
    while found := next(((name, value) for name, value in members if id(value) not in seen and fails(value)), None):
        path, culprit = path + found[0], found[1]
        seen.add(id(culprit))
        members = _members_of(culprit)
    shared = 'Make it with multiprocessing.get_context("spawn")' if "SemLock" in str(error) else "Open it on first use"
    return (
        f"{path or 'The dataset'}, a {type(culprit).__name__}, cannot be sent to the DataLoader's workers "
        f'({explain(error)}). {shared}, or pass multiprocessing_context="fork" to do without the protections.'
    )


def _members_of(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, types.FunctionType):
        code = value.__code__
        captured = {
            name: cell.cell_contents for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True)
        }
        captured |= {name: value.__globals__[name] for name in code.co_names if name in value.__globals__}
        yield from ((f" -> {name}", item) for name, item in captured.items())
    elif not type(value).__module__.startswith("multiprocessing"):
        yield from ((f".{name}", item) for name, item in getattr(value, "__dict__", {}).items())
        yield from (
            (f".{name}", item) for name, item in vars(type(value)).items() if isinstance(item, types.FunctionType)
        )
