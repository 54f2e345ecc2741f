"""Short digests of a batch and of the global random generators. Neither waits for a GPU."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
import xxhash

from ray_resilience import randomness

_MOST_BYTES = 256 << 10
_SAMPLES = 512  # Each is a cache miss.
_MOST_ITEMS = 256
_DEEPEST = 5
_MASK = (1 << 32) - 1


def of_batch(batch: Any) -> int:
    """Text and numbers count only in a batch without arrays, since beside them they are often paths and timings."""
    leaves = list(_leaves(batch, 0))
    arrays = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor | numpy.ndarray)]
    digest = xxhash.xxh3_64()
    for leaf in arrays or leaves:
        digest.update(_bytes_of(leaf) if arrays else ascii(leaf).encode())
    return digest.intdigest()


def of_generators() -> tuple[int, int, int, int]:
    """In the order of ``protocol.GENERATORS``."""
    bits = numpy.random.get_state(legacy=False)["state"]
    words = bits["key"][:4].tolist() if "key" in bits else ()
    cuda = randomness.global_generators().get("cuda")
    return (
        hash(random.getstate()[1][-8:]) & _MASK,  # A Mersenne Twister's position and a few words tell its state.
        xxhash.xxh32_intdigest(str((words, bits["pos"]) if words else bits).encode()),
        xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().data) & _MASK,
        0 if cuda is None else xxhash.xxh32_intdigest(cuda.get_state().numpy().data),
    )


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor | numpy.ndarray | str | bytes | int | float):
        yield value
    elif depth < _DEEPEST:
        items = value.values() if isinstance(value, Mapping) else value
        items = items if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", {}).values()
        for _, item in zip(range(_MOST_ITEMS), items, strict=False):
            yield from _leaves(item, depth + 1)


def _bytes_of(array: Any) -> Any:
    """Of a large array, evenly spaced values. Of one on a GPU or of an unusual kind, only the shape."""
    if isinstance(array, torch.Tensor):
        if type(array) is not torch.Tensor or array.is_nested or array.is_quantized:
            return b""
        if not array.is_cpu or array.layout != torch.strided:
            return str(array.shape).encode()
        try:
            array = array.numpy()
        except (TypeError, RuntimeError):  # NumPy lacks its type, or it requires gradients.
            array = array.detach().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
    if array.dtype.hasobject:
        return str(array.shape).encode()
    if array.nbytes > _MOST_BYTES:
        return array.flat[:: array.size // _SAMPLES | 1].tobytes()
    return array.tobytes()
