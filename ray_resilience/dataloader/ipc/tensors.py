"""Pickles tensors so that their bytes can travel apart from the pickle, as NumPy's do."""

import pickle
from typing import Any

import numpy
import torch


def is_ordinary(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.device.type == "cpu"
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_conj() or value.is_neg() or value.requires_grad)
        and not vars(value)
    )


def reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Views of one storage stay views: pickle's memo sees the same storage object."""
    return _tensor_on, (
        tensor.untyped_storage(),
        tensor.dtype,
        tensor.storage_offset(),
        tuple(tensor.shape),
        tensor.stride(),
    )


def reduce_storage(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    return _storage_on, (pickle.PickleBuffer(bytes_of(storage).data),)


def bytes_of(storage: torch.UntypedStorage) -> numpy.ndarray[Any, Any]:
    # Not Tensor.numpy(), which would forbid the owner to resize the storage ever after.
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return numpy.from_dlpack(whole) if whole.numel() else numpy.empty(0, numpy.uint8)


def _tensor_on(storage: Any, dtype: torch.dtype, offset: int, shape: Any, stride: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, stride)


def _storage_on(buffer: Any) -> torch.UntypedStorage:
    if not len(buffer):
        return torch.UntypedStorage()
    flat = torch.frombuffer(bytearray(buffer) if memoryview(buffer).readonly else buffer, dtype=torch.uint8)
    # A small one came inside the pickle. A copy makes it an ordinary, aligned tensor.
    return (flat.clone() if isinstance(buffer, bytearray) else flat).untyped_storage()
