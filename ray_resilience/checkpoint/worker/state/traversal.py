"""Looks inside the user's containers and objects, and names each place alike in every process."""

import collections
import functools
import gc
import itertools
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

Path = tuple[str | int, ...]
Result = TypeVar("Result")

ATOMS = frozenset({int, float, complex, bool, str, bytes, types.NoneType})

_MAPPINGS = (dict, types.MappingProxyType)
_SEQUENCES = (list, tuple, collections.deque)
_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
_SIGNS_OF_STATE = ("state_dict", "get_state", "getstate", "bit_generator", "__getattr__", "_is_per_rank")
_HEAP_TYPE = 1 << 9
_SCAN_FROM_ITEMS = 32
_SCAN_LEVELS = 5
_SCAN_AT_MOST_ITEMS = 20_000_000


def _cached(function: Callable[[type], Result]) -> Callable[[type], Result]:
    return functools.lru_cache(maxsize=1024)(function)


class Found(NamedTuple):
    value: Any
    path: Path
    parent: "Found | None"
    in_object: bool
    """Whether anything but dicts, lists and tuples lies on the way here."""


def key_of(path: Path) -> str:
    """Join a path as ``torch.distributed.checkpoint`` does."""
    return ".".join(map(str, path))


def name_of(key: Any, position: int) -> str:
    """Name an item of a mapping. A key that would read differently in the next process goes by its position."""
    if type(key) in (str, int):
        return str(key)
    if isinstance(key, frozenset) and key:
        return f"frozenset({{{', '.join(sorted(map(repr, key)))}}})"
    return f"#{position}" if isinstance(key, torch.Tensor) or " at 0x" in str(key) else str(key)


def walk(value: Any, path: Path, is_wanted: Callable[[Any], bool]) -> Iterator[Found]:
    """Yield each place that holds a wanted thing, in order. Every container is entered once."""
    stack, entered = [Found(value, path, None, False)], set()
    while stack:
        found = stack.pop()
        if is_wanted(found.value):
            yield found
        elif id(found.value) not in entered:
            entered.add(id(found.value))
            in_object = found.in_object or not (isinstance(found.value, dict) or type(found.value) in (list, tuple))
            inside = [
                Found(item, (*found.path, name), found, in_object)
                for name, item in _children(found.value)
                if type(item) not in ATOMS
            ]
            stack.extend(reversed(inside))


def _children(value: Any) -> Iterator[tuple[str | int, Any]]:
    if isinstance(value, _MAPPINGS):
        if not is_bulk_data(value):
            for position, (key, item) in enumerate(value.items()):
                if isinstance(key, torch.Tensor):
                    yield f"#key{position}", key
                yield name_of(key, position), item
    elif isinstance(value, _SEQUENCES):
        if not is_bulk_data(value):
            yield from enumerate(value)
    elif is_plain_class(type(value)):
        yield from attributes_of(value).items()


def is_bulk_data(container: Collection[Any]) -> bool:
    """Whether a long container surely holds no tensor and nothing with state. Takes no Python step per item."""
    if len(container) < _SCAN_FROM_ITEMS:
        return False
    level = list(container.values() if isinstance(container, _MAPPINGS) else container)
    for _ in range(_SCAN_LEVELS):
        classes = set(map(type, level))
        if len(level) > _SCAN_AT_MOST_ITEMS or any(map(_may_have_state, classes)):
            return False
        nested = {cls for cls in classes if issubclass(cls, _MAPPINGS + _SEQUENCES) or is_plain_class(cls)}
        if not nested:
            return True
        if nested != classes:
            level = list(itertools.compress(level, map(nested.__contains__, map(type, level))))
        level = gc.get_referents(*level)
    return False


@_cached
def _may_have_state(cls: type) -> bool:
    return issubclass(cls, torch.Tensor) or any(hasattr(cls, name) for name in _SIGNS_OF_STATE)


@_cached
def is_plain_class(cls: type) -> bool:
    """Whether an instance is nothing but its attributes. One that pickles in its own way is left to that."""
    if cls is types.SimpleNamespace:
        return True
    bases = cls.__mro__[:-1]
    if not bases or not all(base.__flags__ & _HEAP_TYPE for base in bases):
        return False
    hooks = [vars(base)[name] for base in bases for name in _PICKLE_HOOKS if name in vars(base)]
    # A frozen dataclass with slots is given hooks that only list its fields.
    return cls.__new__ is object.__new__ and all(getattr(hook, "__module__", "") == "dataclasses" for hook in hooks)


@_cached
def _slots_of(cls: type) -> tuple[str, ...]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def attributes_of(instance: Any) -> dict[str, Any]:
    slots = {name: getattr(instance, name) for name in _slots_of(type(instance)) if hasattr(instance, name)}
    return {**getattr(instance, "__dict__", {}), **slots}


def set_attributes(instance: Any, attributes: Mapping[str, Any]) -> None:
    """Set them as unpickling does, which a frozen dataclass allows."""
    slots = _slots_of(type(instance))
    for name, value in attributes.items():
        if name in slots:
            object.__setattr__(instance, name, value)
        else:
            vars(instance)[name] = value
