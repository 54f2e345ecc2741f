"""Where a loader is in its pass over the data, and how a new process gets there with the same random draws.

A resumed pass is begun again under the random states that it began with, so that it has the same order and seeds. It
then skips indices without loading them. Only an iterable dataset without ``state_dict`` is read again from its start.
"""

import collections
import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.utils.data

from ray_resilience import attempt, randomness
from ray_resilience._compat.torch import loader as torch_loader
from ray_resilience.dataloader.generators import Generators, States, Transparent
from ray_resilience.dataloader.ipc.worker_states import ByWorker, Collate, Initialize, WorkerStates
from ray_resilience.errors import CheckpointError
from ray_resilience.log import warn_once

_END = object()


class SkipOnce(Transparent):
    """A sampler or batch sampler whose next pass leaves out its first items, of ``order`` if that is given."""

    def __init__(self, sampler: Any, count: int, order: Iterable[Any] | None = None) -> None:
        self.wrapped, self._count, self._order = sampler, count, order

    def __iter__(self) -> Iterator[Any]:
        return self._rest_of(iter(self.wrapped))

    def __len__(self) -> int:
        return len(self.wrapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)

    def _rest_of(self, items: Iterator[Any]) -> Iterator[Any]:
        count, self._count = self._count, 0  # Only now: torch makes an iterator that it never uses.
        order, self._order = self._order, None
        yield from itertools.islice(items if order is None else order, count, None)


class _Fetch(NamedTuple):
    before: States
    batch: Any


@dataclass
class _Pass:
    """The random states are those of the process that iterates.

    Attributes:
        start: Before ``iter``.
        workers: None unless they report their states.
        workers_at_start: Those of workers that have served an earlier pass.
        reuses_workers: Then ``iter`` drew no seed for them.
        first: Before the first ``next``, where a loader without workers draws its order.
        early: What a wrapper had fetched ahead at the save. It has been fetched again, and comes first.
        ahead: What a wrapper has fetched and not yet handed to the training loop.
        handle: What the loop iterates, for as long as it does.
    """

    start: States
    workers: WorkerStates | None
    workers_at_start: ByWorker
    reuses_workers: bool
    first: States | None = None
    fetched: int = 0
    has_ended: bool = False
    early: collections.deque[_Fetch] = field(default_factory=collections.deque)
    ahead: collections.deque[_Fetch] = field(default_factory=collections.deque)
    handle: Callable[[], Any] | None = None

    def take(self, running: Iterator[Any]) -> Any:
        batch: Any = next(running, _END)
        return batch if self.workers is None or batch is _END else self.workers.untag(batch)

    def worker_states(self, batches_ago: int = 0) -> ByWorker:
        return self.workers.before_the_last(batches_ago) if self.workers else {}


class Position:
    """The place of one loader. ``Checkpointer`` saves it when the loader is in the state.

    Attributes:
        pace: Given how many batches a resume must read again, it yields once for each.
    """

    def __init__(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        self._reference = weakref.ref(loader)  # Its persistent workers end with it.
        self._generators = Generators(
            generator=loader.generator,
            batch_sampler=loader.batch_sampler,
            sampler=loader.sampler,
            collate_fn=loader.collate_fn,
            dataset=loader.dataset,
        )
        self._is_iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self._is_saved = False
        self._read_ahead = 0
        self._pass: _Pass | None = None
        self._loops_pass: _Pass | None = None
        self._is_the_loop = False
        self.pace: Callable[[int], Iterable[Any]] = range
        self._to_resume: dict[str, Any] | None = None
        self._workers_seed: randomness.State | None = None
        self._stateful_twin: Any = None

    @property
    def _loader(self) -> Any:
        return self._reference()

    def will_be_saved(self) -> None:
        """From the next pass on, workers report their random states, and torchdata follows what has a state."""
        self._is_saved = True

    def is_read_ahead(self, batches: int) -> None:
        """A wrapper holds up to that many that the loop has not had. It then calls ``hand_over`` and ``end_pass``."""
        self._read_ahead = batches

    @contextlib.contextmanager
    def read_by_the_loop(self) -> Iterator[None]:
        """The pass that is read in this block is the one to save, also if a callback begins another."""
        self._is_the_loop = True
        try:
            yield
        finally:
            self._is_the_loop = False

    def hand_over(self, batches: int) -> list[Any]:
        """Note that the training loop has taken that many batches, and return them as they were on the CPU."""
        ahead = now.ahead if (now := self._loops_pass or self._pass) else collections.deque()
        return [ahead.popleft().batch for _ in range(batches) if ahead and ahead[0].batch is not _END]

    def end_pass(self) -> None:
        if (now := self._loops_pass or self._pass) is not None:
            now.has_ended = True
            now.ahead.clear()

    def state_dict(self) -> dict[str, Any]:
        """Return the place. That draws nothing and starts no worker."""
        self._generators.search()
        own = {"own": randomness.to_plain(self._generators.own_states())}
        if self._to_resume is not None or (now := self._loops_pass or self._pass) is None:
            return {"ended": True, **(self._to_resume or {}), **own}
        workers, batches = self._loader.num_workers, now.fetched - sum(each.batch is not _END for each in now.ahead)
        has_ended = now.has_ended or self._was_left_at_its_end(now)
        state = {"ended": has_ended, "num_workers": workers, **own}
        if self._stateful_twin is not None:
            state["torchdata"] = self._stateful_twin.state_dict()
        if self._workers_seed is not None and (has_ended or now.reuses_workers):
            state["workers_seed"] = randomness.to_plain(self._workers_seed)
        if has_ended:
            return state | {"workers": now.worker_states() if self._workers_seed else {}}
        state |= {"batches": batches, "batch_size": self._loader.batch_size}
        state |= {"start": randomness.to_plain(now.start), "first": randomness.to_plain(now.first)}
        state["ahead"] = [randomness.to_plain(each.before) for each in now.ahead]
        if self._stateful_twin is not None:
            return state | {"skipped": batches, "workers": now.worker_states()}
        if self._is_iterable or (workers and now.workers is None):
            return state | {"skipped": 0, "workers": now.workers_at_start}
        skipped = batches - batches % (workers or 1)  # Workers take batches in turn, beginning with the first.
        return state | {"skipped": skipped, "workers": now.worker_states(now.fetched - skipped)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next batch be the one that followed the save."""
        self._to_resume, loader = dict(state), self._loader
        self._generators.set(randomness.from_plain(state["own"]))
        if (then := state.get("batch_size", loader.batch_size)) != loader.batch_size:
            warn_once(
                f"A DataLoader was saved in a pass with batch_size={then}, and now has {loader.batch_size}. It begins "
                f"a new pass, so rows are trained twice. To go on where it was, set batch_size={then}."
            )
            self._to_resume = None
        elif state.get("num_workers", loader.num_workers) != loader.num_workers:
            self._to_resume |= {"workers": {}, "first": None}
            if not (self._is_iterable or state["ended"]):
                self._to_resume["skipped"] = state["batches"]

    def begin(self, running: Any = None) -> tuple[Any, _Pass]:
        """Return torch's iterator for a pass. With persistent workers that may be the ``running`` one."""
        running, now = self._begin(running)
        if self._is_the_loop:
            self._loops_pass = now
        return running, now

    def _begin(self, running: Any) -> tuple[Any, _Pass]:
        saved, self._to_resume = self._to_resume, None
        self._generators.search()
        if saved is not None and not saved["ended"]:
            with self._generators.undisturbed():
                return self._resume(saved)
        start = self._generators.states()
        if running is None or saved is not None or (last := self._pass) is None:
            return self._create(saved or {}, start)
        self._pass = _Pass(start, last.workers, last.worker_states(), reuses_workers=True)
        if self._stateful_twin is not None:
            return iter(self._stateful_twin), self._pass
        torch_loader.begin_another_pass(running, self._loader)
        return running, self._pass

    def was_restored(self) -> bool:
        """Since the last ``begin``."""
        return self._to_resume is not None

    def fetch(self, running: Any, now: _Pass) -> Any:
        if self._is_the_loop:
            self._loops_pass = now
        if now.early:
            before, batch = now.early.popleft()
        else:
            before = self._generators.states() if (self._read_ahead and self._is_saved) or not now.fetched else {}
            batch = now.take(running)
        if not now.fetched:
            now.first = before
            self._generators.search()
        now.fetched += batch is not _END
        if self._read_ahead:
            now.ahead.append(_Fetch(before, batch))
            if len(now.ahead) > self._read_ahead:  # Someone else iterates, and hands nothing over.
                now.ahead.popleft()
        elif batch is _END:
            now.has_ended = True
        else:
            attempt.note_batch(batch, begins_a_pass=now.fetched == 1)
        if batch is _END:
            raise StopIteration
        return batch

    def _was_left_at_its_end(self, now: _Pass) -> bool:
        """As by ``zip``, which stops before ``StopIteration``. An exception leaves a pass too, but does not end it."""
        is_left = now.handle is not None and now.handle() is None and sys.exc_info()[0] is None
        is_plain = not (self._is_iterable or self._read_ahead or self._stateful_twin is not None)
        return is_left and is_plain and now.fetched == torch_loader.length_of(self._loader)

    def _create(self, saved: Mapping[str, Any], start: States) -> tuple[Any, _Pass]:
        loader, states = torch_loader.twin_of(self._loader), saved.get("workers", {})
        is_persistent = loader.persistent_workers and loader.num_workers > 0
        self._pass = now = _Pass(start, None, states, reuses_workers=is_persistent and "workers_seed" in saved)
        self._workers_seed = self._stateful_twin = None
        if now.reuses_workers:
            self._workers_seed = seed = randomness.from_plain(saved["workers_seed"])
            loader.generator = randomness.new_generator(seed)
        elif is_persistent:
            self._workers_seed = randomness.state_of(loader.generator or torch.default_generator)
        if loader.num_workers and (self._is_saved or saved):
            now.workers = WorkerStates(states, recent=loader.num_workers + self._read_ahead)
            loader.collate_fn = Collate(loader.collate_fn)
            goes_on = is_persistent or not saved.get("ended", True)
            ended = torch_loader.workers_that_ended(saved.get("torchdata", {})) if goes_on else set()
            loader.worker_init_fn = Initialize(loader.worker_init_fn, loader.collate_fn, states, ended)
        may_change_over = self._is_saved and not self._read_ahead and saved.get("ended", True)
        if "torchdata" in saved or (may_change_over and _has_state(loader)):
            return self._iterator_of_torchdata(loader, saved), now
        if loader.num_workers and saved.get("skipped"):
            torch_loader.wrap_index_sampler(loader, lambda sampler: SkipOnce(sampler, saved["skipped"]))
        return torch_loader.plain_iterator(loader), now

    def _iterator_of_torchdata(self, loader: Any, saved: Mapping[str, Any]) -> Any:
        self._stateful_twin = torch_loader.stateful_twin_of(loader)
        if "torchdata" in saved:
            self._stateful_twin.load_state_dict(saved["torchdata"])
            if saved["ended"]:
                with self._generators.undisturbed():
                    self._stateful_twin.state_dict()  # It builds the ended pass's iterator, which draws a seed again.
        return iter(self._stateful_twin)

    def _resume(self, saved: Mapping[str, Any]) -> tuple[Any, _Pass]:
        start, first = randomness.from_plain(saved["start"]), randomness.from_plain(saved["first"])
        self._generators.set(start)
        running, now = self._create(saved, start)
        self._generators.set(first or {})
        now.first, now.fetched = first, saved["skipped"]
        if not self._loader.num_workers and self._stateful_twin is None:
            torch_loader.skip_indices(running, saved["skipped"])
        for _ in self.pace(saved["batches"] - now.fetched):
            if now.take(running) is _END:
                raise CheckpointError(
                    f"The checkpoint was saved after {saved['batches']} batches of a pass, but the loader now ends "
                    f"after {now.fetched}. Resume with the same data, or start a new run."
                )
            now.fetched += 1
        for states in map(randomness.from_plain, saved["ahead"]):
            self._generators.set(states)
            now.early.append(_Fetch(states, now.take(running)))
        return running, now


class Batches:
    """Stands for torch's iterator. Of several over one loader, the newest is the one whose place is saved."""

    def __init__(self, position: Position) -> None:
        self._position = position
        self._running, self._pass = position.begin()

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        if self._position.was_restored():
            self._reset()
        return self._position.fetch(self._running, self._pass)

    def __len__(self) -> int:
        return len(self._running)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_running"), name)

    def _reset(self, _loader: Any = None) -> None:
        """torch calls it for a further pass of persistent workers."""
        handle = self._pass.handle
        self._running, self._pass = self._position.begin(self._running)
        self._pass.handle = handle


class Handle:
    """One for each ``iter``. With persistent workers the loader keeps the ``Batches``, which so outlive the loop."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        batches._pass.handle = weakref.ref(self)  # noqa: SLF001

    def __iter__(self) -> "Handle":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)


def _has_state(loader: Any) -> bool:
    """By torchdata's protocol."""
    parts = (loader.dataset, loader.sampler, loader.batch_sampler)
    return any(hasattr(type(part), "state_dict") and hasattr(type(part), "load_state_dict") for part in parts)
