"""Unpickles an entry while it is being saved, since much that pickles does not load. Nothing goes to a GPU."""

import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from ray_resilience.checkpoint.state import structure, tensors
from ray_resilience.checkpoint.state.tensors import REFERENCE, Reference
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
    except _NeedsAnotherEntryError:
        pass
    except Exception as error:
        raise ConfigError(
            f"state[{key!r}] cannot be saved: it pickles, but does not load again ({explain(error)}). "
            "Give it state_dict() and load_state_dict(), or leave it out."
        ) from error
    return resolver.loaded


def draws_random_numbers(action: Callable[[], object]) -> bool:
    """Run it, and undo its draws: a constructor that unpickling calls must not change the run."""
    before = _generator_states()
    try:
        action()
        return pickle.dumps(_generator_states()) != pickle.dumps(before)
    finally:
        random.setstate(before[0])
        numpy.random.set_state(before[1])
        torch.set_rng_state(torch.from_numpy(before[2]))


def _generator_states() -> tuple[Any, Any, Any]:
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state().numpy()


class _NeedsAnotherEntryError(Exception):
    pass


class _OtherEntry:
    """The live object must not be touched, so the trial ends where unpickling would use it."""

    def get_parameter(self, name: str) -> "_OtherEntry":
        return _OtherEntry()

    def __getattr__(self, name: str) -> Any:
        raise _NeedsAnotherEntryError


class _OverBuffers:
    def __init__(self, data_of: DataOf, classes: dict[bytes, type], on_copies: bool) -> None:
        self.loaded = Loaded()
        self._data_of, self._classes, self._on_copies = data_of, classes, on_copies

    def tensor(self, reference: Reference, cls: Any = None) -> torch.Tensor:
        data = self._data_of(reference[REFERENCE])
        if data is None:
            data = torch.empty(0, device="cpu")
        # Only an object that pickles in its own way, whose tensors have no name, gets the chance to change them.
        is_exposed = reference.get("name", "") is None
        tensor = tensors.dressed(data.clone() if is_exposed and self._on_copies else data.detach(), reference, cls)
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
