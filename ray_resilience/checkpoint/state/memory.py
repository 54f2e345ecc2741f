"""Keeps track of the live memory that a restore fills, so that no tensor spoils another that it overlaps."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from ray_resilience.checkpoint.state import tensors
from ray_resilience.errors import CheckpointError


@dataclass(frozen=True)
class _Staged:
    key: str
    live: torch.Tensor
    stored: torch.Tensor
    neighbours: list[torch.Tensor]
    may_move: bool


@dataclass
class LiveMemory:
    _content: dict[Hashable, Hashable] = field(default_factory=dict)
    _spans: dict[Hashable, list[tuple[int, int, torch.Tensor]]] = field(default_factory=dict)
    _ends: dict[Hashable, int] = field(default_factory=dict)
    _staged: list[_Staged] = field(default_factory=list)

    def fork(self) -> "LiveMemory":
        spans = {storage: list(found) for storage, found in self._spans.items()}
        return LiveMemory(copy.copy(self._content), spans, copy.copy(self._ends), list(self._staged))

    def claim(self, key: str, live: torch.Tensor, content: Hashable, may_move: bool) -> torch.Tensor | None:
        """Return where to read a live tensor's content to, or None if that very memory is to take other content."""
        local = tensors.local_part(live).detach()
        identity = tensors.identity_of(local)
        is_tied = identity in self._content
        if self._content.setdefault(identity, content) != content:
            return None
        if tensors.is_sharded(live):
            return live
        neighbours = [] if is_tied or not local.numel() else self._add_span(local)
        if (neighbours and may_move) or tensors.may_overlap_itself(local) or live.is_inference():
            stored = torch.empty(local.shape, dtype=local.dtype, device="cpu")
            self._staged.append(_Staged(key, live, stored, neighbours, may_move))
            return stored
        return local

    def _add_span(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        storage, start = (tensor.device, tensor.untyped_storage().data_ptr()), tensor.data_ptr()
        last = sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
        end, spans = start + (last + 1) * tensor.element_size(), self._spans.setdefault(storage, [])
        is_beyond_all = start >= self._ends.get(storage, 0)
        neighbours = [] if is_beyond_all else [other for low, high, other in spans if low < end and start < high]
        spans.append((start, end, tensor))
        self._ends[storage] = max(end, self._ends.get(storage, 0))
        return neighbours

    def settle(self) -> None:
        """After the read, fill each overlapping tensor in place if that suits all. Else it gets its own memory."""
        for staged in self._staged:
            local = tensors.local_part(staged.live).detach()
            stored = staged.stored.to(local.device)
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
