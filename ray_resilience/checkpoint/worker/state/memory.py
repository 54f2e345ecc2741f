"""Keeps track of the live memory that a restore fills, so that no tensor spoils another that it overlaps."""

import bisect
import collections
import operator
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from ray_resilience.checkpoint.worker.state import tensors
from ray_resilience.errors import CheckpointError

Sharing = dict[str, int | None]
"""Tensors that overlapped have one number. One without an address has None, and one that lay alone is left out."""

_START = operator.itemgetter(0)


def sharing_of(identities: dict[str, Any]) -> Sharing:
    """Group the tensors of a snapshot, each given by its ``identity_of``."""
    sharing: Sharing = {}
    spans = collections.defaultdict(list)
    for key, identity in identities.items():
        if isinstance(identity, tuple) and 0 not in identity[3]:
            device, start, dtype, shape, strides, *_ = identity
            spans[device].append((start, start + _bytes_spanned(dtype, shape, strides), key))
        else:
            sharing[key] = None
    groups: list[list[str]] = []
    for on_device in spans.values():
        reach = 0
        for start, end, key in sorted(on_device):
            if start >= reach:
                groups.append([])
            groups[-1].append(key)
            reach = max(reach, end)
    return sharing | {key: number for number, keys in enumerate(groups) if len(keys) > 1 for key in keys}


def _bytes_spanned(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return (1 + sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))) * dtype.itemsize


@dataclass(frozen=True)
class _Staged:
    key: str
    live: torch.Tensor
    stored: torch.Tensor
    neighbours: list[torch.Tensor]
    may_move: bool
    must_move: bool


@dataclass
class LiveMemory:
    _sharing: Sharing | None
    """None if the checkpoint does not say."""
    _content: dict[Hashable, tuple[str, Hashable]] = field(default_factory=dict)
    _spans: dict[Hashable, list[tuple[int, int, str, torch.Tensor]]] = field(default_factory=dict)
    """Of each storage, in the order of their starts."""
    _longest: dict[Hashable, int] = field(default_factory=dict)
    _staged: list[_Staged] = field(default_factory=list)

    def fork(self) -> "LiveMemory":
        spans = {storage: list(found) for storage, found in self._spans.items()}
        return LiveMemory(self._sharing, dict(self._content), spans, dict(self._longest), list(self._staged))

    def claim(self, key: str, live: torch.Tensor, content: Hashable, may_move: bool) -> torch.Tensor | None:
        """Return where to read a live tensor's content to, or None if that very memory belongs to another."""
        local = tensors.local_part(live).detach()
        identity = tensors.identity_of(local)
        is_tied = identity in self._content
        owner, owners_content = self._content.setdefault(identity, (key, content))
        if owners_content != content or (is_tied and may_move and self._lay_apart(key, owner)):
            return None
        if tensors.is_sharded(live):
            return live
        overlapped = {} if is_tied or not local.numel() else self._add_span(key, local)
        neighbours = list(overlapped.values())
        must_move = may_move and any(self._lay_apart(key, other) for other in overlapped)
        if (neighbours and may_move) or tensors.may_overlap_itself(local) or live.is_inference():
            stored = torch.empty(local.shape, dtype=local.dtype, device="cpu")
            self._staged.append(_Staged(key, live, stored, neighbours, may_move, must_move))
            return stored
        return local

    def _lay_apart(self, first: str, second: str) -> bool:
        """Equal bytes do not tell: a copy of the best weights equals the model until the next step."""
        if self._sharing is None:
            return False
        groups = {self._sharing.get(key, key) for key in (first, second)}
        return len(groups) > 1 and None not in groups

    def _add_span(self, key: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        storage, start = (tensor.device, tensor.untyped_storage().data_ptr()), tensor.data_ptr()
        end = start + _bytes_spanned(tensor.dtype, tensor.shape, tensor.stride())
        spans = self._spans.setdefault(storage, [])
        longest = self._longest[storage] = max(end - start, self._longest.get(storage, 0))
        first, last = (bisect.bisect_left(spans, address, key=_START) for address in (start - longest, end))
        neighbours = {name: other for _, high, name, other in spans[first:last] if start < high}
        bisect.insort(spans, (start, end, key, tensor), key=_START)
        return neighbours

    def settle(self) -> None:
        """After the read, fill each overlapping tensor in place if that suits all. Else it gets its own memory."""
        for staged in self._staged:
            local = tensors.local_part(staged.live).detach()
            stored = staged.stored.to(local.device)
            if not staged.must_move:
                before = [(tensor, tensor.clone()) for tensor in (local, *staged.neighbours)]
                _fill(local, stored)
                if all(_same_bytes(tensor, wanted) for tensor, wanted in [(local, stored), *before[1:]]):
                    continue
                _fill(*before[0])
            if not staged.may_move:
                raise CheckpointError(f"The elements of {staged.key} share memory here, and differ in the checkpoint.")
            with torch.inference_mode(staged.live.is_inference()):
                staged.live.data = stored.clone()


def _fill(target: torch.Tensor, values: torch.Tensor) -> None:
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
    with torch.inference_mode(target.is_inference()):
        target[once].copy_(values[once])


def _same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
        dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
        return dense.reshape(-1).view(torch.uint8)

    return not first.numel() or torch.equal(bytes_of(first), bytes_of(second))
