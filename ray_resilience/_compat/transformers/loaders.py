"""How accelerate wraps the Trainer's loader, and how its samplers come by their order."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch.utils.data
import transformers
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard, SeedableRandomSampler
from accelerate.utils import broadcast_object_list, send_to_device
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import has_length

from ray_resilience._compat.torch import loader as torch_loader


class TrainLoader:
    """What ``get_train_dataloader`` returned.

    Attributes:
        inner: torch's loader, or None inside a wrapper that may read ahead in an unknown way.
        is_dispatched: Rank 0 reads for all.
        reads_per_batch: How many of the inner loader's batches make one of the Trainer's.
        rows_per_batch: Of all ranks together, if accelerate shares them out in batches of one size.
        sampler: The one that orders the rows, in that case.
    """

    def __init__(self, outer: Any) -> None:
        self.outer, kind = outer, type(outer)
        self.is_dispatched = kind is DataLoaderDispatcher
        is_prepared = self.is_dispatched or kind is DataLoaderShard
        self.inner: Any = outer.base_dataloader if is_prepared else outer
        if torch_loader.innermost(self.inner) is not self.inner:
            self.inner = None
        self.batches = len(outer) if has_length(outer) else None
        dataset = getattr(outer, "dataset", None)
        self.rows = len(dataset) if dataset is not None and has_length(dataset) else None
        self.is_iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        self.is_the_reader = not self.is_dispatched or outer.state.process_index == 0
        self.reads_per_batch = outer.state.num_processes if self.is_dispatched and not outer.split_batches else 1

        self._batcher: Any = getattr(self.inner, "batch_sampler", None)
        shares, shard = self.reads_per_batch, cast(Any, self._batcher)
        if isinstance(shard, BatchSamplerShard):
            shares, self._batcher = 1 if shard.split_batches else shard.num_processes, shard.batch_sampler
        is_regular = is_prepared and type(self._batcher) is torch.utils.data.BatchSampler
        is_regular &= self.is_dispatched or not self.is_iterable
        self.rows_per_batch: int | None = self._batcher.batch_size * shares if is_regular else None
        self.drops_last = is_regular and self._batcher.drop_last
        self.sampler: Any = self._batcher.sampler if is_regular and not self.is_iterable else None

    @property
    def has_given_its_last(self) -> bool:
        """accelerate knows, since it reads one batch ahead."""
        return bool(getattr(self.outer, "end_of_dataloader", False))

    def set_epoch(self, number: int) -> None:
        """As the Trainer does before a pass."""
        if hasattr(self.outer, "set_epoch"):
            self.outer.set_epoch(number)
        if hasattr(transformers.trainer, "BatchRebalanceSampler") and hasattr(self._batcher, "set_epoch"):
            self._batcher.set_epoch(number)

    def in_step_with_the_reader(self, batches: int) -> Iterator[None]:
        """On every rank: yield for each batch that this one skips. A single wait for all of them could time out."""
        [most] = broadcast_object_list([batches])
        for number in range(most):
            if number % self.reads_per_batch == 0:
                broadcast_object_list([None])
            if number < batches:
                yield

    def wrap_sampler(self, wrap: Callable[[Any], Any]) -> None:
        self._batcher.sampler = wrap(self.sampler)

    def order(self) -> dict[str, Any] | None:
        """Return what decides the order of a pass beside its number, or None if that is unknown."""
        sampler, kind = self.sampler, type(self.sampler)
        if kind is SeedableRandomSampler:
            return {"kind": "random", "seed": sampler.initial_seed}
        if kind is LengthGroupedSampler and sampler.generator is None:
            return {"kind": "by length", "batch_size": sampler.batch_size}
        if kind is torch.utils.data.SequentialSampler:
            return {"kind": "sequential"}
        return {"kind": "stream"} if self.is_iterable and self.rows_per_batch else None

    def keep_seed_of(self, order: Mapping[str, Any] | None) -> None:
        """The sampler takes whichever seed the process was last given."""
        if order and "seed" in order and type(self.sampler) is SeedableRandomSampler:
            self.sampler.initial_seed = order["seed"]

    def rows_by_length(self, batch_size: int) -> list[int]:
        """It draws from torch's global generator."""
        return list(LengthGroupedSampler(batch_size, lengths=self.sampler.lengths))

    def padding_of(self, iterator: Any) -> dict[str, torch.Tensor] | None:
        """The dispatcher fills up the last batch of a pass with rows of the first."""
        frame = getattr(iterator, "gi_frame", None) if self.is_dispatched else None
        rows = frame.f_locals.get("first_batch") if frame else None
        if not isinstance(rows, Mapping) or not all(isinstance(each, torch.Tensor) for each in rows.values()):
            return None
        return {name: each.to("cpu", copy=True) for name, each in rows.items()}

    def pad_with(self, rows: Mapping[str, torch.Tensor]) -> None:
        """For the next pass, whose first slice is what the dispatcher keeps for that."""
        outer, usual = self.outer, self.outer.slice_fn

        def first_slice(*_: Any, **__: Any) -> Any:
            outer.slice_fn = usual
            return send_to_device(dict(rows), outer.state.device)

        if self.is_dispatched and not outer._drop_last:
            outer.slice_fn = first_slice
