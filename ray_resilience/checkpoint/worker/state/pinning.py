"""Host buffers, pinned for copies from a GPU as far as the system allows."""

import contextlib
import mmap
import weakref

import torch

from ray_resilience.errors import explain
from ray_resilience.log import warn_once

_OWN_PAGES_FROM_BYTES = 1 << 20
_PORTABLE = 1  # cudaHostRegisterPortable


class HostAllocator:
    """After one refusal it pins nothing more, and leaves what can still be locked to NCCL and the loaders."""

    def __init__(self) -> None:
        self._may_pin = True

    def allocate(self, shape: torch.Size, dtype: torch.dtype, source: torch.device) -> torch.Tensor:
        if source.type == "cuda" and self._may_pin:
            try:
                return _pinned(shape, dtype, source)
            except RuntimeError as error:
                _clear_last_error(source)
                self._may_pin = False
                warn_once(
                    f"Host memory for checkpoints could not be pinned ({explain(error).splitlines()[0]}). Saves go on "
                    "with pageable memory, and block training for longer. Check the node's free memory and `ulimit -l`."
                )
        return torch.empty(shape, dtype=dtype, device="cpu")


def _pinned(shape: torch.Size, dtype: torch.dtype, source: torch.device) -> torch.Tensor:
    size = shape.numel() * dtype.itemsize
    if size < _OWN_PAGES_FROM_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    # torch's own pinned allocator rounds up to a power of two, which can double the memory.
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    pages.madvise(mmap.MADV_DONTFORK)  # A forked loader worker would get its own copy of pinned pages at once.
    buffer = torch.frombuffer(pages, dtype=dtype).view(shape)
    if code := int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, _PORTABLE)):
        raise RuntimeError(f"cudaHostRegister returned CUDA error {code}")
    weakref.finalize(buffer, _unpin, buffer.data_ptr(), source, pages).atexit = False
    return buffer


def _unpin(address: int, source: torch.device, _pages_kept_mapped_until_now: mmap.mmap) -> None:
    with contextlib.suppress(RuntimeError):
        if int(torch.cuda.cudart().cudaHostUnregister(address)):
            _clear_last_error(source)


def _clear_last_error(device: torch.device) -> None:
    """CUDA keeps a failed call's error, and torch would raise it at the user's next kernel.

    torch has no binding for ``cudaGetLastError``, but calls it after each launch. An error that a second launch still
    meets is a broken context, and is raised.
    """
    with contextlib.suppress(RuntimeError):
        _launch_a_kernel(device)
    _launch_a_kernel(device)


def _launch_a_kernel(device: torch.device) -> None:
    torch.ones(1, device=device)
