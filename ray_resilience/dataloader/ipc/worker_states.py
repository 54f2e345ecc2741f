"""Brings the loader workers' random states to the parent with each batch, and back into new workers."""

import collections
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch.utils.data

from ray_resilience import randomness
from ray_resilience._compat.torch import loader as torch_loader
from ray_resilience.dataloader.generators import Generators

PlainStates = dict[str, Any]
ByWorker = dict[str, PlainStates]


class Tagged(NamedTuple):
    """A named tuple, which torch's pinning looks into. ``changed`` is JSON, or empty if the worker drew nothing."""

    batch: Any
    worker: int
    changed: str


class Collate:
    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self.collate_fn = collate_fn

    def begin(self, worker: int, states: PlainStates) -> None:
        info = torch.utils.data.get_worker_info()
        self._generators = Generators(dataset=info and info.dataset, collate_fn=self.collate_fn)
        self._generators.set(randomness.from_plain(states))
        self._worker, self._last, self._is_first = worker, randomness.to_plain(self._generators.states()), True

    def __call__(self, samples: Any) -> Tagged:
        batch = self.collate_fn(samples)
        if self._is_first:
            self._is_first = False
            self._generators.search()
        before, self._last = self._last, randomness.to_plain(self._generators.states())
        changed = {path: state for path, state in self._last.items() if state != before.get(path)}
        return Tagged(batch, self._worker, json.dumps(changed) if changed else "")


class Initialize:
    """``ended`` are the workers that had no rows left in the saved pass."""

    def __init__(
        self, worker_init_fn: Callable[[int], None] | None, collate: Collate, states: ByWorker, ended: set[int]
    ) -> None:
        self.worker_init_fn, self._collate, self._states, self._ended = worker_init_fn, collate, states, ended

    def __call__(self, worker: int) -> None:
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)
        self._collate.begin(worker, self._states.get(str(worker), {}))
        if worker in self._ended:
            torch_loader.leave_first_pass_empty()


class WorkerStates:
    """In the parent: what each worker's generators were after each of the last few batches."""

    def __init__(self, states: Mapping[str, PlainStates], recent: int) -> None:
        self._settled = {worker: dict(each) for worker, each in states.items()}
        self._recent: collections.deque[tuple[int, str]] = collections.deque()
        self._most_recent = recent

    def untag(self, tagged: Tagged) -> Any:
        self._recent.append((tagged.worker, tagged.changed))
        if len(self._recent) > self._most_recent:
            _apply(self._settled, *self._recent.popleft())
        return tagged.batch

    def before_the_last(self, batches: int) -> ByWorker:
        states = {worker: dict(each) for worker, each in self._settled.items()}
        for worker, changed in list(self._recent)[: len(self._recent) - batches]:
            _apply(states, worker, changed)
        return states


def _apply(states: ByWorker, worker: int, changed: str) -> None:
    if changed:
        states.setdefault(str(worker), {}).update(json.loads(changed))
