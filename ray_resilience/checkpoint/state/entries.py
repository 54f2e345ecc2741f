"""Sorts the user's ``state`` into entries, each of which is read and put back in one piece."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy
import torch

from ray_resilience._compat.torch_checkpoint import unwrapped
from ray_resilience.errors import ConfigError

Path = tuple[str | int, ...]


@dataclass
class PerRank:
    """Marks state that differs by rank, such as a data loader or a random generator.

    Each rank gets its own back. With another number of workers it is left as it is, with a warning. A plain value is
    read and written as ``value``.
    """

    value: Any


class RngState:
    """The global random generators of Python, NumPy, torch and this worker's GPU. Use it as ``PerRank(RngState())``."""

    def state_dict(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "numpy": numpy.random.get_state(), "torch": torch.get_rng_state()}
        return state | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        random.setstate(state["python"])
        numpy.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])


@dataclass(frozen=True)
class Entry:
    """One model, optimizer, tensor or plain value of the state."""

    path: Path
    kind: Literal["module", "tensor", "stateful", "value"]
    subject: Any
    per_rank: bool
    get: Callable[[], Any]
    put: Callable[[Any], object]

    @property
    def key(self) -> str:
        return key_of(self.path)


def key_of(path: Path) -> str:
    """Join a path as ``torch.distributed.checkpoint`` does."""
    return ".".join(map(str, path))


def map_tensors(value: Any, path: Path, is_leaf: Callable[[Any], bool], change: Callable[[Any, Path], Any]) -> Any:
    """Copy nested dicts, lists and tuples with each leaf changed. The containers keep their types and attributes."""
    if is_leaf(value):
        return change(value, path)
    if isinstance(value, dict):
        changed = copy.copy(value)
        for name, item in value.items():
            changed[name] = map_tensors(item, (*path, str(name)), is_leaf, change)
        return changed
    if type(value) in (list, tuple):
        return type(value)(
            item if type(item) in (int, float, str) else map_tensors(item, (*path, index), is_leaf, change)
            for index, item in enumerate(value)
        )
    return value


def entries_of(state: Any) -> list[Entry]:
    if not isinstance(state, MutableMapping):
        raise ConfigError(f'state must be a dict, not a {type(state).__name__}. For example: {{"model": model}}')
    entries = list(_entries_in(state, (), per_rank=False))
    keys = [entry.key for entry in entries]
    if len(set(keys)) < len(keys):
        raise ConfigError(f"Two entries of state are both stored as {max(keys, key=keys.count)!r}. Rename one.")
    return entries


def _entries_in(container: Any, path: Path, per_rank: bool) -> Iterator[Entry]:
    for slot, subject in container.items() if isinstance(container, Mapping) else enumerate(container):

        def replace(value: Any, slot: Any = slot) -> None:
            if container[slot] is not value and not (isinstance(container, tuple) and container[slot] == value):
                container[slot] = value

        yield from _entries_of(
            subject, (*path, str(slot) if isinstance(container, Mapping) else slot), per_rank, replace
        )


def _entries_of(subject: Any, path: Path, per_rank: bool, replace: Callable[[Any], None]) -> Iterator[Entry]:
    if isinstance(subject, PerRank):
        yield from _entries_of(subject.value, path, True, lambda value: setattr(subject, "value", value))
        return
    _refuse_unsaveable(subject, path)
    if isinstance(subject, torch.nn.Module):
        module = unwrapped(subject)
        yield Entry(path, "module", module, per_rank, module.state_dict, module.load_state_dict)
    elif accessors := _accessors(subject):
        yield Entry(path, "stateful", subject, per_rank, *accessors)
    elif isinstance(subject, torch.Tensor):
        yield Entry(path, "tensor", subject, per_rank, lambda: subject, replace)
    elif _holds_objects(subject):
        yield from _entries_in(subject, path, per_rank)
    else:
        yield Entry(path, "value", subject, per_rank, lambda: subject, replace)


def _accessors(subject: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    if isinstance(subject, type):
        return None
    for getter, setter in (("state_dict", "load_state_dict"), ("get_state", "set_state"), ("getstate", "setstate")):
        if callable(getattr(subject, getter, None)) and callable(getattr(subject, setter, None)):
            return getattr(subject, getter), getattr(subject, setter)
    if isinstance(subject, numpy.random.Generator):
        bits = subject.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None


def _holds_objects(subject: Any) -> bool:
    items = subject.values() if isinstance(subject, dict) else subject if isinstance(subject, list | tuple) else ()
    return any(
        type(item) not in (int, float, str) and (isinstance(item, PerRank) or _accessors(item) or _holds_objects(item))
        for item in items
    )


def _refuse_unsaveable(subject: Any, path: Path) -> None:
    """These would seem to be saved, and would not come back."""
    if isinstance(subject, torch.utils.data.DataLoader) and not _accessors(subject):
        raise ConfigError(
            f"state[{key_of(path)!r}] is a DataLoader, which has no state_dict(). "
            "Use torchdata's StatefulDataLoader, or save the number of batches done."
        )
    if isinstance(subject, torch.nn.Module):
        is_partitioned = hasattr(next(subject.parameters(), None), "ds_id")
        if is_partitioned or type(subject).__module__.startswith("deepspeed.runtime"):
            raise ConfigError(
                f"state[{key_of(path)!r}] belongs to DeepSpeed, whose state_dict() is incomplete. "
                "Use: with checkpointer.folder(step) as path: engine.save_checkpoint(path)"
            )
