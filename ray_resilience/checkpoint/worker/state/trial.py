"""Unpickles an entry while it is being saved, since much that pickles does not load. Nothing goes to a GPU."""

import gc
import pickle
import random
import traceback
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from ray_resilience.checkpoint.worker.state import structure, tensors
from ray_resilience.checkpoint.worker.state.tensors import REFERENCE, Reference
from ray_resilience.errors import ConfigError, explain

DataOf = Callable[[str], torch.Tensor | None]


@dataclass
class Loaded:
    value: Any = None
    is_whole: bool = True
    """False if it refers to other entries, which are not loaded."""
    listed: dict[int, Any] = field(default_factory=dict)
    """By id, the tensors that the files list under their own path."""


def load(key: str, stored: bytes, data_of: DataOf, classes: dict[bytes, type], on_copies: bool) -> Loaded:
    resolver = _OverBuffers(data_of, classes, on_copies)
    try:
        if structure.is_graph(stored):
            resolver.loaded.value = structure.Graph(stored).load(resolver)
        else:
            resolver.loaded.value = structure.load_tree(stored, key, resolver.tensor)
    except Exception as error:
        if _is_inconclusive(error, resolver):
            return Loaded(is_whole=False)
        raise ConfigError(
            f"state[{key!r}] cannot be saved: it pickles, but does not load again ({explain(error)}). "
            "Give it state_dict() and load_state_dict(), or leave it out."
        ) from error
    return resolver.loaded


def _is_inconclusive(error: Exception, resolver: "_OverBuffers") -> bool:
    """An error proves nothing if the code that raised it had a stand-in within reach, or cannot be looked into."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    theirs = [frame for frame in frames if frame.f_globals.get("__package__") != __package__]
    if not theirs:
        return not resolver.loaded.is_whole
    reached = _reachable_from(value for frame in theirs for value in frame.f_locals.values())
    return _OtherEntry in map(type, reached.values()) or any(id(tensor) in reached for tensor in resolver.stand_ins)


def _reachable_from(values: Iterable[Any]) -> dict[int, Any]:
    stack, seen = list(values), {}
    while stack:
        value = stack.pop()
        # Through these the whole process is within reach.
        if id(value) not in seen and not issubclass(type(value), type | types.ModuleType | types.FrameType):
            seen[id(value)] = value
            stack += (value.__closure__ or ()) if type(value) is types.FunctionType else gc.get_referents(value)
    return seen


def has_finalizer(cls: type) -> bool:
    """A trial copy of such an object would clean up what the live one still uses."""
    return isinstance(getattr(cls, "__del__", None), types.FunctionType)


def has_side_effects(attempt: Callable[[], Loaded]) -> bool:
    """Run a trial, and undo what it did to the global generators and the finalizers that it registered."""
    before, finalizers = _generator_states(), _finalizers()
    try:
        _move_generators()  # Else a value that sets the generators to what it has just saved would go unnoticed.
        moved = pickle.dumps(_generator_states())
        loaded = attempt()
        new = _finalizers() - finalizers
        own = _reachable_from([loaded.value]) if new else {}
        detached = [each.detach() for each in new if (alive := each.peek()) and id(alive[0]) in own]
        return bool(detached) or pickle.dumps(_generator_states()) != moved
    finally:
        random.setstate(before[0])
        numpy.random.set_state(before[1])
        for generator, state in zip(_torchs_generators(), before[2], strict=False):
            generator.set_state(torch.from_numpy(state))


def _finalizers() -> set[Any]:
    return set(vars(weakref.finalize)["_registry"])


def _move_generators() -> None:
    numpy.random.random()
    for generator in _torchs_generators():
        generator.manual_seed(random.getrandbits(63))


def _torchs_generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]  # The GPUs have none until CUDA starts.


def _generator_states() -> tuple[Any, Any, list[Any]]:
    of_torch = [generator.get_state().numpy() for generator in _torchs_generators()]
    return random.getstate(), numpy.random.get_state(), of_torch


class _OtherEntry:
    """Stands for a live object, which must not be touched."""

    def get_parameter(self, name: str) -> "_OtherEntry":
        return _OtherEntry()


class _OverBuffers:
    def __init__(self, data_of: DataOf, classes: dict[bytes, type], on_copies: bool) -> None:
        self.loaded = Loaded()
        self.stand_ins: list[torch.Tensor] = []
        """Host tensors that a restore would give as DTensors, or on a GPU."""
        self._data_of, self._classes, self._on_copies = data_of, classes, on_copies

    def tensor(self, reference: Reference, cls: Any = None) -> torch.Tensor:
        data = self._data_of(reference[REFERENCE])
        if data is None:
            data = torch.empty(0, device="cpu")
        # Only an object that pickles in its own way, whose tensors have no name, gets the chance to change them.
        is_exposed = reference.get("name", "") is None
        tensor = tensors.dressed(data.clone() if is_exposed and self._on_copies else data.detach(), reference, cls)
        if reference["device"] != "cpu" or "sharded" in reference:
            self.stand_ins.append(tensor)
        if "name" not in reference:
            self.loaded.listed[id(tensor)] = tensor
        return tensor

    def object(self, key: str) -> Any:
        self.loaded.is_whole = False
        return _OtherEntry()

    def holder(self, key: str, cls: Any) -> Any:
        return cls.__new__(cls)

    def device(self, reference: Reference) -> torch.device:
        return torch.device("cpu")

    def local_class(self, reference: Reference) -> type:
        return self._classes[reference["pickle"]]
