"""Lists the values other than tensors for torch's own loader. Our restore reads them from the structure instead.

That loader asks for each leaf of a dict on its own, and an item takes over a kilobyte however small it is. So a usual
state is listed leaf by leaf, and bulk data in few items.
"""

import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle

from ray_resilience._compat.torch import checkpoint as torch_checkpoint
from ray_resilience.checkpoint.worker.state import structure, traversal
from ray_resilience.checkpoint.worker.state.snapshot import Snapshot
from ray_resilience.checkpoint.worker.state.traversal import ATOMS, Path, key_of

_MOST_LEAVES = 1000
_FEW_LEAVES = 100
_COMPACT_FROM_BYTES = 2 << 10
_OPTIMIZERS_GROUPS = "param_groups"
"""Always listed leaf by leaf, so that torch can load any optimizer."""

_Child = tuple[str | int, Any]
_Item = tuple[Path, bytes]


def items_of(snapshot: Snapshot, keys: Iterable[str]) -> Iterator[_Item]:
    """Unpickle these entries on trial, and yield the path and the ``torch.save`` of each item."""
    siblings: dict[Path, list[_Child]] = {}
    listed: dict[int, Any] = {}
    for key in keys:
        if (loaded := snapshot.load(key)).is_whole:
            listed |= loaded.listed
            siblings.setdefault(snapshot.paths[key][:-1], []).append((snapshot.paths[key][-1], loaded.value))
    for path, children in siblings.items():
        yield from _Lister(listed).items_in(path, children, ())


class _Lister:
    def __init__(self, tensors: dict[int, Any]) -> None:
        self._tensors = tensors

    def items_in(self, path: Path, children: list[_Child], above: tuple[int, ...]) -> Iterator[_Item]:
        """Of a container that must be taken apart. Beside each tensor, one more leaf makes no difference."""
        plain = {
            index: child
            for index, child in enumerate(children)
            if child[0] != _OPTIMIZERS_GROUPS and id(child[1]) not in above and not self._must_split(child[1])
        }
        allowed = _MOST_LEAVES + len(children) - len(plain)
        group = _saved(dict(plain.values())) if len(plain) > allowed else None
        if group is not None:
            yield (key_of((*path, "#values")),), group
        counts = {index: self._count(value, above) for index, (_, value) in plain.items() if group is None}
        # A scheduler stays loadable by leaf, however a history beside it grows.
        most = next(
            (most for most in (_MOST_LEAVES, _FEW_LEAVES) if sum(n for n in counts.values() if n <= most) <= allowed), 0
        )
        for index, (name, value) in enumerate(children):
            place = (*path, name)
            if name == _OPTIMIZERS_GROUPS:
                yield from self._leaf_by_leaf(value, place, above)
            elif index not in plain:
                if id(value) not in self._tensors and id(value) not in above:
                    yield from self.items_in(place, list(_children_of(value)), (*above, id(value)))
            elif group is None:
                whole = _saved(value) if not most or counts[index] > most else None
                yield from self._leaf_by_leaf(value, place, above) if whole is None else [(place, whole)]

    def _count(self, value: Any, above: tuple[int, ...]) -> int:
        return len(list(itertools.islice(self._leaves(value, (), above), _MOST_LEAVES + 1)))

    def _leaf_by_leaf(self, value: Any, path: Path, above: tuple[int, ...]) -> Iterator[_Item]:
        for place, leaf in self._leaves(value, path, above):
            if (saved := _saved(leaf)) is not None:
                yield place, saved

    def _leaves(self, value: Any, path: Path, above: tuple[int, ...]) -> Iterator[tuple[Path, Any]]:
        if id(value) in self._tensors or id(value) in above:
            return
        if isinstance(value, dict) or any(
            isinstance(item, dict) or id(item) in self._tensors for item in _nested_in(value)
        ):
            for name, item in _children_of(value):
                yield from self._leaves(item, (*path, name), (*above, id(value)))
        else:
            yield path, value

    def _must_split(self, value: Any) -> bool:
        return type(value) not in ATOMS and any(
            id(item) in self._tensors or (isinstance(item, dict) and _OPTIMIZERS_GROUPS in item)
            for item in _nested_in(value)
        )


def _children_of(container: Any) -> Iterable[_Child]:
    if isinstance(container, dict):
        return ((traversal.name_of(key, position), item) for position, (key, item) in enumerate(container.items()))
    return enumerate(container)


def _nested_in(value: Any) -> Iterator[Any]:
    """Yield the value and all that its dicts, lists and tuples hold, but for numbers and strings."""
    stack, seen = [value], set()
    while stack:
        if id(value := stack.pop()) not in seen:
            seen.add(id(value))
            yield value
            if isinstance(value, dict | list | tuple):
                items = value.values() if isinstance(value, dict) else value
                stack += [item for item in items if type(item) not in ATOMS]


def _saved(value: Any) -> bytes | None:
    """Return None for what ``torch.save`` refuses. That must not fail a checkpoint which we can restore."""
    try:
        compact, usual = io.BytesIO(), io.BytesIO()
        torch_checkpoint.save_without_crc32(value, compact, cloudpickle, protocol=5)
        if compact.tell() > structure.DEFLATE_UP_TO_BYTES:
            return compact.getvalue()
        if compact.tell() > _COMPACT_FROM_BYTES:
            return torch_checkpoint.deflated(compact)
        torch_checkpoint.save_without_crc32(value, usual, cloudpickle)
        return usual.getvalue()
    except Exception:
        return None
