"""Finds the random generators that a dataset, a sampler or a collator draws from, in any process."""

import collections
import contextlib
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ray_resilience import randomness
from ray_resilience._compat import collators
from ray_resilience.randomness import State

States = dict[str, State]
"""By path. A global generator's has no dot."""

_DEEPEST = 6
_MOST_OBJECTS = 500
# A longer list or dict holds samples, and not transforms.
_MOST_ITEMS = 32
_BARREN = (str, bytes, int, float, type, types.ModuleType, types.NoneType, torch.Tensor)


class Generators:
    """The global generators, and those that the given objects hold."""

    def __init__(self, **roots: Any) -> None:
        self._roots = roots
        self.search()

    def search(self) -> None:
        """Call it again after a first batch, since some collators make their generator only then."""
        found = [each for each in self._walk() if randomness.is_generator(each[1])]
        self._own = {path: value for path, value, _ in found}
        self._holders = {path: holder for path, _, holder in found}

    def states(self) -> States:
        return {path: randomness.state_of(each) for path, each in (randomness.global_generators() | self._own).items()}

    def own_states(self) -> States:
        return {path: randomness.state_of(each) for path, each in self._own.items()}

    def set(self, states: Mapping[str, State]) -> None:
        known = randomness.global_generators() | self._own
        if any("." in path for path in states.keys() - known.keys()):
            self._make_missing(states)
            known |= self._own
        for path in known.keys() & states.keys():
            randomness.set_state(known[path], states[path])
            collators.keep_generator_of(self._holders.get(path))

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        before = self.states()
        try:
            yield
        finally:
            self.set(before)

    def _make_missing(self, states: Mapping[str, State]) -> None:
        for path, value, holder in self._walk():
            if value is None and path in states and hasattr(holder, "__dict__"):
                vars(holder)[path.rpartition(".")[2]] = randomness.new_generator(states[path])
        self.search()

    def _walk(self) -> list[tuple[str, Any, Any]]:
        """Return paths, values and their holders, the nearest first."""
        found = [(f"loader.{name}", root, None) for name, root in self._roots.items()]
        waiting, seen = collections.deque((path, value, 0) for path, value, _ in found), set[int]()
        while waiting and len(seen) < _MOST_OBJECTS:
            path, holder, depth = waiting.popleft()
            if id(holder) in seen or depth == _DEEPEST or issubclass(type(holder), (*_BARREN, *randomness.KINDS)):
                continue
            seen.add(id(holder))
            holder = holder.wrapped if isinstance(holder, Transparent) else holder
            for name, value in _children_of(holder):
                found.append((f"{path}.{name}", value, holder))
                waiting.append((f"{path}.{name}", value, depth + 1))
        return found


class Transparent:
    """A wrapper of ours. The paths below it are those of what it wraps, so they hold in a run without it."""

    wrapped: Any


def _children_of(holder: Any) -> list[tuple[Any, Any]]:
    kind = type(holder)
    if issubclass(kind, dict | list | tuple):
        items = dict.items(holder) if issubclass(kind, dict) else enumerate(holder)
        return [item for item in items if isinstance(item[0], str | int)] if len(holder) <= _MOST_ITEMS else []
    if kind is functools.partial:
        return [("func", holder.func), ("args", holder.args), ("keywords", holder.keywords)]
    if kind is types.MethodType:
        return [("self", holder.__self__)]
    children = []
    with contextlib.suppress(TypeError, ValueError):  # It has slots, or a cell is empty.
        if kind is types.FunctionType:
            children += [(name, holder.__globals__.get(name)) for name in holder.__code__.co_names]
            children = [child for child in children if randomness.is_generator(child[1])]
            cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
            children += [(name, cell.cell_contents) for name, cell in cells]
        else:
            children += vars(holder).items()
    return children
