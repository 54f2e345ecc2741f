"""How torch's and torchdata's loaders start their workers, and how others wrap a loader."""

import inspect
import itertools
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data._utils import signal_handling

WORKER_ARGUMENTS = {
    "dataset": 1,
    "index_queue": 2,
    "data_queue": 3,
    "done_event": 4,
    "collate_fn": 6,
    "init_fn": 9,
    "worker_id": 10,
    "num_workers": 11,
}
"""Their places in the arguments of both libraries' ``_worker_loop``."""

_SHARED = {"dataset": 1, "collate_fn": 6, "worker_init_fn": 9}
_QUEUES = (2, 3, 4)


class WorkerArguments:
    def __init__(self, loop: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._args = args
        self.tasks, self.results, self.done = (args[place] for place in _QUEUES)
        self.worker_id, self.num_workers = args[WORKER_ARGUMENTS["worker_id"]], args[WORKER_ARGUMENTS["num_workers"]]
        self.shared_parts = {name: args[place] for name, place in _SHARED.items()}
        if takes_a_holder(loop):
            (self.shared_parts["dataset"],) = self.shared_parts["dataset"]

    def without_shared_parts(self) -> list[Any]:
        return [None if place in (*_SHARED.values(), *_QUEUES) else value for place, value in enumerate(self._args)]


def takes_a_holder(loop: Callable[..., None]) -> bool:
    """From 2.14 on, torch passes the dataset in a list that the worker empties."""
    return "dataset_holder" in inspect.signature(loop).parameters


def with_shared_parts(
    loop: Callable[..., None], args: list[Any], parts: dict[str, Any], tasks: Any, results: Any, done: Any
) -> list[Any]:
    if takes_a_holder(loop):
        parts = {**parts, "dataset": [parts["dataset"]]}
    filled = {place: parts[name] for name, place in _SHARED.items()} | dict(
        zip(_QUEUES, (tasks, results, done), strict=True)
    )
    return [filled.get(place, value) for place, value in enumerate(args)]


def describe_task(task: Any) -> str:
    """A task is (number, indices), and in torchdata (number, (indices, take_snapshot))."""
    if not isinstance(task, tuple):
        return "it had no samples in hand"
    number, indices = task
    if isinstance(indices, tuple) and len(indices) == 2 and isinstance(indices[1], bool):
        indices = indices[0]
    if indices is None or (isinstance(indices, list) and indices[:1] == [None]):
        return f"it was reading batch {number} of an iterable dataset"
    shown = (
        f"{indices[:64]!r} and {len(indices) - 64} more"
        if isinstance(indices, list) and len(indices) > 64
        else repr(indices)
    )
    return f"it was loading samples {shown}"


def prepare_worker(allocate: Callable[[int], torch.UntypedStorage], after_signal_handlers: Callable[[], None]) -> None:
    """In a worker's process: keep torch from using ``/dev/shm`` itself, and from hiding a crash's traceback."""
    torch.UntypedStorage._new_shared = staticmethod(lambda size, *, device="cpu": allocate(size))  # type: ignore[method-assign]
    torch.UntypedStorage.share_memory_ = lambda self, *args, **kwargs: self  # type: ignore[method-assign]
    install = signal_handling._set_worker_signal_handlers

    def install_then_ours() -> None:
        install()
        after_signal_handlers()

    signal_handling._set_worker_signal_handlers = install_then_ours


def is_in_shared_memory(value: torch.Tensor | torch.UntypedStorage) -> bool:
    """Then the user means the workers to see later changes, as with an epoch counter."""
    if isinstance(value, torch.Tensor):
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        return is_plain and is_in_shared_memory(value.untyped_storage())
    if value.device.type != "cpu" or not value.is_shared() or value.filename is not None:
        return False
    try:  # A privately mapped file calls itself shared too.
        return int(value._get_shared_fd()) >= 0  # type: ignore[attr-defined]
    except RuntimeError:
        return True  # Shared by name.


def crosses_processes(value: Any) -> bool:
    """Has multiprocessing a way of its own to send this, as for a pipe or a shared tensor?"""
    if isinstance(value, torch.TypedStorage):
        return is_in_shared_memory(value._untyped_storage)
    from_library = type(value).__module__.startswith(("multiprocessing", "torch", "socket"))
    return (from_library or hasattr(value, "_wrapper")) and type(value) in ForkingPickler._extra_reducers  # type: ignore[attr-defined]


def innermost(loader: Any) -> Any:
    """Return the loader that starts the workers: Ray keeps it in one attribute, and accelerate in another."""
    while (
        inner := next(
            (
                vars(loader)[name]
                for name in ("_dataloader", "base_dataloader")
                if name in getattr(loader, "__dict__", ())
            ),
            None,
        )
    ) is not None:
        loader = inner
    return loader


def drop_running_workers(loader: Any) -> None:
    """accelerate asks a stateful loader for its state at once, which has forked workers already."""
    if getattr(loader, "_iterator", None) is None:
        return
    if hasattr(loader, "state_dict"):
        loader.load_state_dict(loader.state_dict())
    loader._iterator = None


def twin_of(loader: Any) -> Any:
    """Return a loader of torch's own class with the same parts, which may be changed for one iterator."""
    twin = object.__new__(torch.utils.data.DataLoader)
    vars(twin).update(vars(loader), _iterator=None)
    return twin


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def plain_iterator(loader: Any) -> Any:
    return torch.utils.data.DataLoader._get_iterator(loader)


def draw_worker_seed() -> None:
    """As a new iterator does, with or without workers, before its sampler draws."""
    torch.empty((), dtype=torch.int64).random_()


def begin_another_pass(iterator: Any, loader: Any) -> None:
    iterator._reset(loader)


def wrap_index_sampler(loader: Any, wrap: Callable[[Any], Any]) -> None:
    vars(loader)["batch_sampler" if loader._auto_collation else "sampler"] = wrap(loader._index_sampler)


def skip_indices(iterator: Any, batches: int) -> None:
    """For an iterator without workers: pass over that many batches without loading them."""
    next(itertools.islice(iterator._sampler_iter, batches, batches), None)


def stateful_twin_of(loader: Any) -> Any:
    from torchdata.stateful_dataloader import StatefulDataLoader

    names = {*inspect.signature(StatefulDataLoader.__init__).parameters} & vars(loader).keys()
    if loader.batch_size is None and loader.batch_sampler is not None:
        names -= {"batch_size", "sampler", "drop_last"}
    else:
        names -= {"batch_sampler"}  # torchdata's own asks the sampler for its state.
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        names -= {"sampler"}
    arguments = {name: getattr(loader, name) for name in names}
    return StatefulDataLoader(**arguments | {"multiprocessing_context": loader.multiprocessing_context})


def workers_that_ended(state: Any) -> set[int]:
    """In a state of torchdata's. It would ask them again, and a dataset that has rewound itself would start over."""
    workers = state.get("_snapshot", {}).get("_worker_snapshots", {}).values()
    return {each["worker_id"] for each in workers if (each.get("fetcher_state") or {}).get("fetcher_ended")}


def leave_first_pass_empty() -> None:
    """From a ``worker_init_fn``."""
    kind = torch.utils.data.dataloader._DatasetKind
    create = kind.create_fetcher

    def create_ended(*args: Any) -> Any:
        kind.create_fetcher = staticmethod(create)  # type: ignore[method-assign]
        fetcher = create(*args)
        fetcher.fetch = lambda _: next(iter(()))
        return fetcher

    kind.create_fetcher = staticmethod(create_ended)  # type: ignore[method-assign]


def is_torchdatas(loader: Any) -> bool:
    return isinstance(loader, torch.utils.data.DataLoader) and "next_iter_state" in vars(loader)


def torchdatas_state(loader: Any) -> Any:
    """Asked before its first pass, the loader would start its workers and draw their seed."""
    return loader.state_dict() if loader._iterator is not None else loader.next_iter_state or {}


def around_next_iterator(loader: Any, context: Callable[[], Any]) -> None:
    """Have the loader make its next iterator inside that context, and later ones as usual."""

    def get_iterator() -> Any:
        del loader._get_iterator
        with context():
            return loader._get_iterator()

    loader._get_iterator = get_iterator


def wrapper_that_iterates(loader: Any) -> Any:
    """From inside ``_get_iterator``: return the wrapper from Ray's ``prepare_data_loader`` that called it, if any."""
    frame: Any = sys._getframe(1)
    while (frame := frame.f_back) is not None and frame.f_code.co_name == "__iter__":
        if getattr(frame.f_locals.get("self"), "__dict__", {}).get("_dataloader") is loader:
            return frame.f_locals["self"]
    return None
