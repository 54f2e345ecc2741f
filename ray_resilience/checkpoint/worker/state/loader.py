"""Matches a stored state to the live one. Nothing live is changed until every rank has planned and fetched."""

import contextlib
import functools
import gc
import graphlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ray_resilience._compat.torch import checkpoint as torch_checkpoint
from ray_resilience.checkpoint.worker.state import entries, held, structure
from ray_resilience.checkpoint.worker.state.entries import Entry
from ray_resilience.checkpoint.worker.state.links import Links, object_in
from ray_resilience.checkpoint.worker.state.structure import Graph
from ray_resilience.checkpoint.worker.state.targets import RANK_0S, REMEDY, MisfitError, Targets, some
from ray_resilience.checkpoint.worker.state.tensors import REFERENCE, Reference
from ray_resilience.checkpoint.worker.state.traversal import ATOMS, Found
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
    return {torch_checkpoint.METADATA_FILE, structure.file_of(0), structure.file_of(0 if resized else rank)}


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """A restore keeps dozens of objects per tensor, for which Python would scan its whole heap again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class Loader:
    """Build it once the ``index_files`` are in the folder, then fetch ``files``, then ``load``."""

    @torch.inference_mode(False)  # A tensor made in that mode could not be trained.
    @_without_full_collections()
    def __init__(self, live: list[Entry], folder: Path, rank: int, resized: bool) -> None:
        self._resized = resized
        self._structures, sharing = structure.read_file(folder, 0)
        differing = self._structures.pop(None, [])
        self._differing = set(differing if resized else ())
        if not resized:
            own, sharing = structure.read_file(folder, rank)
            self._structures |= own
            self._structures.pop(None, None)
        reader = torch_checkpoint.Reader(folder)
        self._values: dict[tuple[str, int], tuple[Any, Any]] = {}
        self._to_copy: set[str] = set()
        """The held objects that fit, and yet would be left with something that the restore replaces."""
        while True:
            self._targets = Targets(reader, rank, resized, sharing)
            self._links = Links(self._targets, self._structures)
            self._links.objects |= {each.key: each.subject for each in live if each.kind in ("module", "stateful")}
            self._known = {id(subject) for subject in self._links.objects.values()}
            self._wanted: list[tuple[Entry, str, str]] = []
            self._steps = self._plan(live)
            if not (stale := self._links.stale_objects()):
                break
            self._to_copy |= stale
        self._links.refuse_to_train_what_is_replaced()
        self._plan_copies()
        if rank == 0:
            for key in sorted(self._structures.keys() - {entry.key for entry in live}):
                if not any(prefix in self._links.held_keys for prefix in _prefixes(key)):
                    self._note(_UNUSED, key)
        self.files = self._targets.files()

    @property
    def warnings(self) -> list[str]:
        keys: dict[str, dict[str, None]] = {}
        for text, key in sorted(self._targets.notes, key=lambda note: note[0] == RANK_0S):
            keys.setdefault(text, {})[key] = None
        return [f"{text} {some(list(found))}." for text, found in keys.items()]

    @torch.inference_mode(False)
    @_without_full_collections()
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
        values = {entry.key: self._value_of(entry) for entry in chosen}
        contents = {entry.key: held.contents_of(entry, values[entry.key], self._known) for entry in chosen}
        for entry in chosen:
            self._links.planned.append((entry, contents[entry.key]))
            self._targets.add_live(entry, contents[entry.key].tensors)
            self._known |= {id(found.value) for found in contents[entry.key].objects.values()}
            self._links.classes_in_use |= contents[entry.key].classes
            if entry.key in self._differing:
                self._note(RANK_0S, entry.key)
        steps: dict[str, list[_Step]] = {}
        shared: dict[tuple[int, bytes], Callable[[], Any]] = {}
        # Models first: another entry may hold views of their weights, which must not be overwritten through it.
        gets = {}
        for entry in sorted(chosen, key=lambda entry: entry.kind != "module"):
            with _explaining(entry.key):
                steps[entry.key] = self._match_objects(entry, contents[entry.key])
                if entry.kind == "module":
                    gets[entry.key] = self._match(entry, values[entry.key])
        for entry in sorted(chosen, key=lambda entry: entry.kind != "tensor"):
            with _explaining(entry.key):
                get = gets.get(entry.key) or self._match(entry, values[entry.key])
            if entry.kind == "value" and type(entry.subject) not in (*ATOMS, tuple):
                # What is one object here, and was equal there, stays one.
                get = shared.setdefault((id(entry.subject), self._structures[entry.key]), get)
            steps[entry.key].append((functools.partial(self._links.put, entry), get))
        return [step for entry in chosen for step in steps[entry.key]]

    def _value_of(self, entry: Entry) -> Any:
        """Ask once, however often this rank plans."""
        if (label := (entry.key, id(entry.subject))) not in self._values:
            # Asking a data loader for its state would start its workers and draw from the random generator.
            is_loader = isinstance(entry.subject, torch.utils.data.DataLoader)
            self._values[label] = entry.subject, None if is_loader else entry.get()
        return self._values[label][1]

    def _choose(self, live: list[Entry]) -> list[Entry]:
        left = {entry.key: None for entry in live if entry.per_rank and self._resized}
        absent = [entry for entry in live if entry.key not in self._structures and entry.key not in left]
        if needed := [entry.key for entry in absent if entry.kind != "value"]:
            raise MisfitError(f"It has no {some(needed)}; it holds {some(list(self._structures))}. {REMEDY}")
        for key in left:
            self._note(_LEFT, key)
        stored = self._structures if absent else ()
        containers = {prefix for key in stored for prefix in _prefixes(key.rpartition(".")[0])}
        for entry in absent:
            self._note(_UNBUILT if entry.key in containers else _ABSENT, entry.key)
        return [entry for entry in live if entry.key in self._structures and entry.key not in left]

    def _match(self, entry: Entry, value: Any) -> Callable[[], Any]:
        stored = self._structures[entry.key]
        if not structure.is_graph(stored):
            tree = structure.load_tree(stored, entry.key, functools.partial(self._tensor_in_tree, entry))
            if entry.kind == "module":
                _compare_names(entry, list(tree), value)
            return lambda: tree
        graph = Graph(stored)
        if entry.kind == "module":
            _compare_names(entry, graph.header.get("names", []), value)
        return self._match_graph(entry, entry.key, graph)

    def _match_objects(self, entry: Entry, contents: held.Contents) -> list[_Step]:
        if entry.kind != "value":
            return []
        if not structure.is_graph(stored := self._structures[entry.key]):
            for key in contents.objects:
                self._note(_COPIED, key)
            return []
        described = Graph(stored).header.get("held", {})
        self._links.held_keys |= described.keys()
        self._links.holders |= contents.holders
        return [
            step
            for key, found in contents.places.items()
            if key in described
            for step in self._match_held(entry, key, found, described[key])
        ]

    def _match_held(self, entry: Entry, key: str, found: Found, described: dict[str, Any]) -> list[_Step]:
        objects, planned, wanted = dict(self._links.objects), list(self._links.planned), list(self._wanted)
        try:
            with self._targets.undoing_a_misfit():
                for aspect, here in held.describe(found.value).items():
                    if described.get(aspect, here) != here:
                        raise MisfitError(f"{key} has the {aspect} {described[aspect]} in it, not {here}. {REMEDY}")
                if key in self._to_copy or id(found.value) in map(id, objects.values()):
                    raise MisfitError(f"{key} is not linked to the same objects in it as here. {REMEDY}")
                parts = entries.entries_at(found, entry.per_rank)
                self._links.objects |= {part.key: part.subject for part in parts if part.kind in ("module", "stateful")}
                self._links.objects[key] = found.value
                if "settings" not in described:
                    return self._plan(parts)
                attributes = held.Attributes(found.value)
                if described.get("attributes"):
                    parts.append(attributes.entry(key, entry.per_rank))
                return [*self._plan(parts), (attributes.apply, lambda: described)]
        except MisfitError:
            if structure.copy_key(key) not in self._structures:
                raise
            self._links.objects, self._links.planned, self._wanted = objects, planned, wanted
            self._note(_COPIED, key)
            return []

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
            elif needed := object_in(reference):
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
        needs = {key: set(map(object_in, self._links.copy_refers_to(key))) for key in self._links.copies}
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            keys = some(error.args[1][1:])
            raise CheckpointError(f"{keys} refer to each other. Build them as they were, before restore.") from None

    def _tensor_in_tree(self, entry: Entry, reference: Reference) -> torch.Tensor:
        self._targets.choose(entry, reference)
        return self._targets.get(reference)


def _load_graph(key: str, graph: Graph, links: Links) -> Any:
    with _explaining(key):
        return graph.load(links)


def _compare_names(entry: Entry, stored: list[str], live: Any) -> None:
    if different := sorted(set(stored) ^ set(live)):
        names = [f"{entry.key}.{name}" for name in different]
        raise MisfitError(f"Only one of the stored model and this one has {some(names)}. {REMEDY}")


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
