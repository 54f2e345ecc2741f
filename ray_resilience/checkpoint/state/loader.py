"""Matches a stored state to the live one. Nothing live is changed until every rank has planned and fetched."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ray_resilience._compat import torch_checkpoint
from ray_resilience.checkpoint.state import entries, held, structure, tensors
from ray_resilience.checkpoint.state.entries import Entry
from ray_resilience.checkpoint.state.structure import Graph
from ray_resilience.checkpoint.state.targets import RANK_0S, REMEDY, MisfitError, Targets
from ray_resilience.checkpoint.state.tensors import REFERENCE, Reference
from ray_resilience.checkpoint.state.traversal import ATOMS, Found
from ray_resilience.checkpoint.state.writer import structure_file
from ray_resilience.errors import CheckpointError, ResilienceError, explain

_LEFT = "The number of workers has changed, so this PerRank state is left as it is:"
_ABSENT = "These values are not in the checkpoint, and are left as they are:"
_UNUSED = "These entries of the checkpoint are not in state, and are not restored:"
_UNBUILT = (
    "These held objects when they were saved. Build the same objects before restore, or they are left as they are:"
)
_COPIED = "This is not built as the saved one was, so it is replaced by a copy of that and not loaded in place:"

_Step = tuple[Callable[[Any], object], Callable[[], Any]]
"""How to put something back, and how to get it once the tensors are read."""


def index_files(rank: int, resized: bool) -> set[str]:
    return {torch_checkpoint.METADATA_FILE, structure_file(0), structure_file(0 if resized else rank)}


class Loader:
    """Build it once the ``index_files`` are in the folder, then fetch ``files``, then ``load``."""

    @torch.inference_mode(False)  # A tensor made in that mode could not be trained.
    def __init__(self, live: list[Entry], folder: Path, rank: int, resized: bool) -> None:
        self._resized = resized
        self._structures: dict[Any, Any] = pickle.loads((folder / structure_file(0)).read_bytes())
        differing = self._structures.pop(None, [])
        self._differing = set(differing if resized else ())
        if not resized:
            self._structures |= pickle.loads((folder / structure_file(rank)).read_bytes())
            self._structures.pop(None, None)
        self._targets = Targets(torch_checkpoint.Reader(folder), rank, resized)
        self._links = _Links(self._targets)
        self._links.objects |= {entry.key: entry.subject for entry in live if entry.kind in ("module", "stateful")}
        self._known = {id(subject) for subject in self._links.objects.values()}
        self._held_keys: set[str] = set()
        self._wanted: list[tuple[Entry, str, str]] = []
        self._steps = self._plan(live)
        self._plan_copies()
        if rank == 0:
            for key in sorted(self._structures.keys() - {entry.key for entry in live}):
                if not any(prefix in self._held_keys for prefix in _prefixes(key)):
                    self._note(_UNUSED, key)
        self.files = self._targets.files()

    @property
    def warnings(self) -> list[str]:
        keys: dict[str, dict[str, None]] = {}
        for text, key in sorted(self._targets.notes, key=lambda note: note[0] == RANK_0S):
            keys.setdefault(text, {})[key] = None
        return [f"{text} {_some(list(found))}." for text, found in keys.items()]

    @torch.inference_mode(False)
    def load(self) -> None:
        self._targets.read()
        values = [(put, get()) for put, get in self._steps]
        for put, value in values:
            put(value)

    def _note(self, text: str, key: str) -> None:
        self._targets.notes.append((text, key))

    def _plan(self, live: list[Entry]) -> list[_Step]:
        chosen = self._choose(live)
        # All at once and before anything else can fail on one rank, since state_dict() may be a collective.
        # Asking a data loader for its state would start its workers and draw from the random generator.
        values = {
            entry.key: None if isinstance(entry.subject, torch.utils.data.DataLoader) else entry.get()
            for entry in chosen
        }
        contents = {entry.key: held.contents_of(entry, values[entry.key], self._known) for entry in chosen}
        for entry in chosen:
            self._targets.offer(entry, contents[entry.key].tensors)
            self._known |= {id(found.value) for found in contents[entry.key].objects.values()}
            self._links.classes_in_use |= contents[entry.key].classes
            if entry.key in self._differing:
                self._note(RANK_0S, entry.key)
        steps: dict[str, list[_Step]] = {}
        shared: dict[tuple[int, bytes], Callable[[], Any]] = {}
        # Models first: another entry may hold views of their weights, which must not be overwritten through it.
        for entry in sorted(chosen, key=lambda entry: _precedence(entry, contents[entry.key])):
            with _explaining(entry.key):
                inner, get = self._match(entry, values[entry.key], contents[entry.key])
            if entry.kind == "value" and type(entry.subject) not in (*ATOMS, tuple):
                # What is one object here, and was equal there, stays one.
                get = shared.setdefault((id(entry.subject), self._structures[entry.key]), get)
            steps[entry.key] = [*inner, (functools.partial(_put, entry), get)]
        return [step for entry in chosen for step in steps[entry.key]]

    def _choose(self, live: list[Entry]) -> list[Entry]:
        left = [entry.key for entry in live if entry.per_rank and self._resized]
        absent = [entry for entry in live if entry.key not in self._structures and entry.key not in left]
        if needed := [entry.key for entry in absent if entry.kind != "value"]:
            raise MisfitError(f"It has no {_some(needed)}; it holds {_some(list(self._structures))}. {REMEDY}")
        for key in left:
            self._note(_LEFT, key)
        for entry in absent:
            was_container = any(key.startswith(f"{entry.key}.") for key in self._structures)
            self._note(_UNBUILT if was_container else _ABSENT, entry.key)
        return [entry for entry in live if entry.key in self._structures and entry.key not in left]

    def _match(self, entry: Entry, value: Any, contents: held.Contents) -> tuple[list[_Step], Callable[[], Any]]:
        stored = self._structures[entry.key]
        if not structure.is_graph(stored):
            for key in contents.objects:
                self._note(_COPIED, key)
            tree = structure.load_tree(stored, entry.key, functools.partial(self._tensor_in_tree, entry))
            if entry.kind == "module":
                _compare_names(entry, list(tree), value)
            return [], lambda: tree
        graph = Graph(stored)
        if entry.kind == "module":
            _compare_names(entry, graph.header.get("names", []), value)
        described = graph.header.get("held", {})
        self._held_keys |= described.keys()
        self._links.holders |= contents.holders
        inner = [
            step
            for key, found in contents.objects.items()
            if key in described
            for step in self._match_held(entry, key, found, described[key])
        ]
        return inner, self._match_graph(entry, entry.key, graph)

    def _match_held(self, entry: Entry, key: str, found: Found, described: dict[str, Any]) -> list[_Step]:
        try:
            with self._targets.undoing_a_misfit():
                if held.class_name(found.value) != described["class"]:
                    raise MisfitError(f"{key} is a {described['class']} in it, and not here. {REMEDY}")
                parts = entries.entries_at(found, entry.per_rank)
                self._links.objects |= {part.key: part.subject for part in parts if part.kind in ("module", "stateful")}
                self._links.objects[key] = found.value
                steps = self._plan(parts)
        except MisfitError:
            if structure.copy_key(key) not in self._structures:
                raise
            self._links.objects.pop(key, None)
            self._note(_COPIED, key)
            return []
        if "settings" in described:
            steps.append((functools.partial(held.apply_settings, found.value), lambda: described["settings"]))
        return steps

    def _match_graph(self, entry: Entry, key: str, graph: Graph) -> Callable[[], Any]:
        structure.refuse_foreign_code(graph.header, f"a function in {key}")
        if self._resized and graph.header.get("same_world_size"):
            raise CheckpointError(
                f"{key} holds one rank's part of a distributed tensor, so it restores only onto as many workers as "
                "saved it."
            )
        for reference in graph.references:
            if REFERENCE in reference:
                self._targets.choose(entry, reference)
            elif "class" in reference:
                self._links.local_class(reference)
            elif needed := reference.get("object") or reference.get("parameter_of"):
                self._wanted.append((entry, key, needed))
        return functools.cache(functools.partial(_load_graph, key, graph, self._links))

    def _plan_copies(self) -> None:
        """Last, when every object that the live state has is known."""
        while self._wanted:
            entry, referrer, key = self._wanted.pop()
            if key in self._links.objects or key in self._links.copies:
                continue
            if (stored := self._structures.get(structure.copy_key(key))) is None:
                raise CheckpointError(f"{referrer} refers to {key}, which this state lacks. Build it before restore.")
            if structure.copy_key(key) in self._differing:
                self._note(RANK_0S, key)
            with _explaining(key):
                self._links.copies[key] = self._match_graph(entry, key, Graph(stored))

    def _tensor_in_tree(self, entry: Entry, reference: Reference) -> torch.Tensor:
        self._targets.choose(entry, reference)
        return self._targets.get(reference)


class _Links:
    """Resolves what graphs refer to, each thing once."""

    def __init__(self, targets: Targets) -> None:
        self.tensor, self.device = targets.get, tensors.device_for
        self.objects: dict[str, Any] = {}
        self.holders: dict[str, Any] = {}
        self.copies: dict[str, Callable[[], Any]] = {}
        self.classes_in_use: set[type] = set()
        self._classes: dict[bytes, type] = {}
        self._copying: set[str] = set()

    def object(self, key: str) -> Any:
        if key not in self.objects:
            if key in self._copying:
                raise CheckpointError(f"{key} and another object refer to each other. Build them before restore.")
            self._copying.add(key)
            self.objects[key] = self.copies[key]()
        return self.objects[key]

    def holder(self, key: str, cls: Any) -> Any:
        if key not in self.holders or type(self.holders[key]).__name__ != cls.__name__:
            self.holders[key] = cls.__new__(cls)
        return self.holders[key]

    def local_class(self, reference: Reference) -> type:
        if reference["pickle"] not in self._classes:
            self._classes[reference["pickle"]] = structure.find_class(reference, self.classes_in_use)
        return self._classes[reference["pickle"]]


def _load_graph(key: str, graph: Graph, links: _Links) -> Any:
    with _explaining(key):
        return graph.load(links)


def _put(entry: Entry, value: Any) -> None:
    live = entry.subject
    # A sparse or wrapped tensor is unpickled anew, but an optimizer goes on with the live one.
    if entry.kind == "tensor" and value is not live and type(value) is type(live) and not tensors.is_plain(live):
        with contextlib.suppress(RuntimeError), torch.no_grad():
            if live.requires_grad and (live.layout, live.shape, live.dtype) == (value.layout, value.shape, value.dtype):
                value = live.copy_(value)
    entry.put(value)


def _precedence(entry: Entry, contents: held.Contents) -> int:
    return 0 if entry.kind == "module" else 1 if contents.objects else 2 if entry.kind == "tensor" else 3


def _compare_names(entry: Entry, stored: list[str], live: Any) -> None:
    if different := sorted(set(stored) ^ set(live)):
        names = [f"{entry.key}.{name}" for name in different]
        raise MisfitError(f"Only one of the stored model and this one has {_some(names)}. {REMEDY}")


@contextlib.contextmanager
def _explaining(key: str) -> Iterator[None]:
    try:
        yield
    except (ResilienceError, OSError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(
            f"state[{key!r}] cannot be loaded ({explain(error)}). "
            "Restore with the code and the libraries that saved it, or leave it out of state."
        ) from error


def _prefixes(key: str) -> Iterator[str]:
    while key:
        yield key
        key = key.rpartition(".")[0]


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")
