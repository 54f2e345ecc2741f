"""Sets where a Ray Data shard goes on. Ray offers that only before the shard is made, and so before any restore."""

import inspect
import posixpath
from collections.abc import Callable, Mapping
from typing import Any

import ray

_ATTEMPT_KEY = "attempt"


def is_batches(value: Any) -> bool:
    """Whether ``iter_batches`` or ``iter_torch_batches`` returned it."""
    return type(value).__name__ == "_IterableFromIterator" and "self" in _variables_of(value)


def _variables_of(batches: Any) -> Mapping[str, Any]:
    return inspect.getclosurevars(batches.iterator_gen).nonlocals


def batches_in(loader: Any) -> Any:
    """Return what the loader from Ray's own ``prepare_trainer`` iterates, or None for another loader."""
    return getattr(getattr(loader, "dataset", None), "__dict__", {}).get("data_iterable")


def replace_batches_in(loader: Any, batches: Any) -> None:
    loader.dataset.data_iterable = batches


class Shard:
    """The ``DataIterator`` behind such batches."""

    def __init__(self, batches: Any) -> None:
        variables = _variables_of(batches)
        self._iterator = iterator = variables["self"]
        self._row_ids: Any = getattr(iterator, "_checkpointer", None)
        self.has_row_ids = self._row_ids is not None and self._ask_coordinator(_is_read_from_files)
        self.batch_size = variables.get("batch_size")
        self.splits = iterator.world_size() if hasattr(iterator, "_coord_actor") else 1
        is_shuffled = bool(variables.get("local_shuffle_buffer_size")) and variables.get("local_shuffle_seed") is None
        self.repeats_its_order = iterator.get_context().execution_options.preserve_order and not is_shuffled

    def split_in_order(self) -> None:
        """Ray prefers to give a rank the blocks on its node, and these differ from one attempt to the next."""

        def change(dataset: Any) -> None:
            if getattr(last := dataset._logical_plan.dag, "locality_hints", None):
                object.__setattr__(last, "locality_hints", None)

        self._change_dataset(change)

    def begin_at_pass(self, number: int) -> None:
        """A seeded shuffle takes the number of the pass into its seed."""
        self._change_dataset(lambda dataset: setattr(dataset.context, "_execution_idx", number))

    def write_row_ids_apart(self) -> str:
        """Ray would overwrite and delete ids that an older checkpoint of ours still needs.

        Return the name of the new place, which is the same on all ranks.
        """
        ids = self._row_ids
        ids._places = getattr(ids, "_places", 0) + 1
        attempt = f"{self._iterator._coord_actor._actor_id.hex()[:16]}-{ids._places}"
        ids._checkpoint_config.delete_checkpoints_after_epoch = False
        root = vars(ids).setdefault("_root", ids._checkpoint_path_unwrapped)
        ids._checkpoint_path_unwrapped = posixpath.join(root, f"{_ATTEMPT_KEY}={attempt}")
        return attempt

    def flush_row_ids(self) -> tuple[int, int]:
        """Write the ids of the rows so far. Return Ray's numbers of the pass and of that write, or -1 for none."""
        state = self._row_ids.state_dict()
        return state["epoch_idx"], state["checkpoint_idx"]

    def leave_out_rows(self, number: int, last_writes: Mapping[str, int]) -> None:
        """Have the next pass, of that number, leave out what these attempts had written by these writes."""
        from ray.data.datasource import PathPartitionFilter

        def is_wanted(parts: Mapping[str, str]) -> bool:
            last = last_writes.get(parts.get(_ATTEMPT_KEY, ""), -1)
            return int(parts["epoch"]) == number and int(parts["checkpoint"]) <= last

        def change(dataset: Any) -> None:
            config = dataset.context.checkpoint_config
            config.checkpoint_path_partition_filter = PathPartitionFilter.of(is_wanted)
            config._should_restore = bool(last_writes)

        self._row_ids._epoch_idx, self._row_ids._latest_committed_checkpoint_idx = number, -1
        self._change_dataset(change)

    def _change_dataset(self, change: Callable[[Any], object]) -> None:
        """A pass begins only once every rank has asked for it, so the first rank can do this for all."""
        iterator = self._iterator
        if not hasattr(iterator, "_coord_actor"):
            change(iterator._base_dataset)
        elif iterator._output_split_idx == 0:
            self._ask_coordinator(change)

    def _ask_coordinator(self, about_dataset: Callable[[Any], Any]) -> Any:
        call = self._iterator._coord_actor.__ray_call__
        return ray.get(call.remote(lambda coordinator: about_dataset(coordinator._base_dataset)))


def _is_read_from_files(dataset: Any) -> bool:
    """Ray leaves rows out only as it reads them. For a dataset in memory it ignores the ids without a word."""

    def is_filtered(operator: Any) -> bool:
        inputs = operator.input_dependencies
        return type(operator).__name__ in ("Read", "ReadFiles") or (bool(inputs) and all(map(is_filtered, inputs)))

    return is_filtered(dataset._logical_plan.dag)
