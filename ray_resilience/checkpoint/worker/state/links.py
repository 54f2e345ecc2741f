"""Links a restored state's objects to each other, so that no optimizer is left training what has been replaced."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from ray_resilience.checkpoint.worker.state import held, structure, tensors
from ray_resilience.checkpoint.worker.state.entries import Entry
from ray_resilience.checkpoint.worker.state.structure import Graph
from ray_resilience.checkpoint.worker.state.targets import REMEDY, MisfitError, Targets, some
from ray_resilience.checkpoint.worker.state.tensors import REFERENCE, Reference
from ray_resilience.checkpoint.worker.state.traversal import key_of

_DISCARDED = "{} works on {}, which is not built as the saved one was and would be replaced. " + REMEDY


class Links:
    """Resolves what graphs refer to, each thing once."""

    def __init__(self, targets: Targets, structures: dict[str, bytes]) -> None:
        self._targets, self._structures = targets, structures
        self.planned: list[tuple[Entry, held.Contents]] = []
        """The entries that are restored, each with what it holds now."""
        self.held_keys: set[str] = set()
        """Of the objects that were held when they were saved."""
        self.tensor, self.device = targets.get, tensors.device_for
        self.objects: dict[str, Any] = {}
        self.holders: dict[str, Any] = {}
        self.copies: dict[str, Callable[[], Any]] = {}
        self.classes_in_use: set[type] = set()
        self._classes: dict[bytes, type] = {}

    def object(self, key: str) -> Any:
        if key not in self.objects:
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

    def copy_refers_to(self, key: str) -> list[Reference]:
        stored = self._structures.get(structure.copy_key(key))
        return [] if stored is None else Graph(stored).references

    def stale_objects(self) -> set[str]:
        """Find the held objects, such as a model's optimizer and its scheduler, that must follow another's copy."""
        objects, chosen = self.objects, self._targets.chosen()
        parameters_of = functools.cache(lambda key: dict(objects[key].named_parameters(remove_duplicate=False)))

        def is_stale(reference: Reference, trained: set[int]) -> bool:
            owner = object_in(reference)
            if owner and owner not in objects:
                return owner in self.held_keys
            if not trained:
                return False
            if "parameter_of" in reference:
                parameter = parameters_of(owner).get(reference["name"])
            else:
                parameter = chosen.get(reference[REFERENCE]) if _is_trainable(reference) else None
            return parameter is not None and id(parameter) not in trained

        trained = {key: held.trained_by(objects[key]) for key in self.held_keys & objects.keys()}
        return {key for key in trained if any(is_stale(each, trained[key]) for each in self.copy_refers_to(key))}

    def refuse_to_train_what_is_replaced(self) -> None:
        """For the optimizers and schedulers that have no copy to take their place."""
        objects, chosen = self.objects, self._targets.chosen()
        replaced: dict[int, str] = {}
        displaced: set[int] = set()
        for entry, contents in self.planned:
            # put() sees to an entry that is a special tensor.
            if entry.kind == "value" or (entry.kind == "tensor" and not _is_special(entry.subject)):
                replaced |= {id(found.value): key_of(found.path) for found in contents.tensors}
            for key, found in contents.places.items():
                if objects.get(key) is found.value:
                    continue
                if isinstance(found.value, torch.nn.Module):
                    replaced |= dict.fromkeys(map(id, found.value.parameters()), key)
                    if key in self.held_keys and any(objects.get(other) is found.value for other in self.held_keys):
                        displaced.add(id(found.value))  # It stays in one place, but maybe not where it was trained.
                elif held.trained_by(found.value) and id(found.value) not in map(id, objects.values()):
                    replaced[id(found.value)] = key
                    for reference in filter(_is_trainable, self.copy_refers_to(key)):
                        if reference[REFERENCE].startswith(structure.copy_key(key)):
                            raise MisfitError(
                                f"{key} does not fit, and its copy would train nothing in state. {REMEDY}"
                            )
        modules = [each.subject for each, _ in self.planned if each.kind == "module"]
        for tensor in chosen.values():
            replaced.pop(id(tensor), None)
        for module in modules if replaced else ():
            for parameter in () if id(module) in displaced else module.parameters():
                replaced.pop(id(parameter), None)
        for entry, _ in self.planned:
            if self.copy_refers_to(entry.key) and held.trained_by(entry.subject):
                continue  # stale_objects() has compared it with the saved one.
            needed = held.trained_by(entry.subject)
            if isinstance(entry.subject, torch.optim.lr_scheduler.LRScheduler):
                needed = {id(getattr(entry.subject, "optimizer", None))}
            if lost := sorted({replaced[each] for each in needed & replaced.keys()}):
                raise MisfitError(_DISCARDED.format(entry.key, some(lost)))

    def put(self, entry: Entry, value: Any) -> None:
        live = entry.subject
        # A sparse or wrapped tensor is unpickled anew, but an optimizer goes on with the live one.
        if entry.kind == "tensor" and value is not live and _is_special(live):
            trainers = [each.key for each, _ in self.planned if id(live) in held.trained_by(each.subject)]
            with contextlib.suppress(RuntimeError), torch.no_grad():
                if (live.requires_grad or trainers) and type(value) is type(live) and _form(live) == _form(value):
                    value = live.copy_(value)
            if trainers and value is not live:
                raise MisfitError(_DISCARDED.format(trainers[0], entry.key))
        entry.put(value)


def object_in(reference: Reference) -> str | None:
    return reference.get("object") or reference.get("parameter_of")


def _is_trainable(reference: Reference) -> bool:
    return bool(reference.get("parameter") or reference.get("requires_grad"))


def _is_special(tensor: torch.Tensor) -> bool:
    return not (tensors.is_plain(tensor) or tensors.is_plain_subclass(tensor))


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.layout, tensor.shape, tensor.dtype
