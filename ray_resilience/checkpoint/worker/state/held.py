"""Finds the modules, optimizers and the like that lie inside a value, such as the fields of a dataclass."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch

from ray_resilience._compat.torch import checkpoint as torch_checkpoint
from ray_resilience.checkpoint.worker.state import entries, traversal
from ray_resilience.checkpoint.worker.state.entries import Entry
from ray_resilience.checkpoint.worker.state.traversal import Found, key_of


@dataclass
class Contents:
    tensors: list[Found] = field(default_factory=list)
    objects: dict[str, Found] = field(default_factory=dict)
    """Each becomes an entry of its own, and is loaded in place."""
    places: dict[str, Found] = field(default_factory=dict)
    """Every place of such an object, also its second one, and those of objects that are entries already."""
    holders: dict[str, Any] = field(default_factory=dict)
    """The user's objects on the way to those. They get their attributes in place."""
    classes: set[type] = field(default_factory=set)


def contents_of(entry: Entry, value: Any, known: set[int], linked: Container[int] = ()) -> Contents:
    """Search what ``entry.get()`` returned. Those in ``known`` are entries already; ``linked`` is left alone."""
    contents, seen = Contents(), set(known)

    def is_wanted(item: Any) -> bool:
        contents.classes.add(type(item))
        return (
            isinstance(item, torch.Tensor)
            or id(item) in linked
            or (type(item) not in (dict, list, tuple) and entries.is_held_object(item))
        )

    for found in traversal.walk(value, entry.path, is_wanted):
        if id(found.value) in linked:
            continue
        if isinstance(found.value, torch.Tensor):
            contents.tensors.append(found)
        elif entry.kind == "value":
            contents.places.setdefault(key_of(found.path), found)
            if id(found.value) not in seen:
                seen.add(id(found.value))
                contents.objects.setdefault(key_of(found.path), found)
            above = found.parent
            while above is not None:
                if traversal.is_plain_class(type(above.value)):
                    contents.holders.setdefault(key_of(above.path), above.value)
                above = above.parent
    return contents


def class_name(value: Any) -> str:
    return type(torch_checkpoint.unwrapped(value) if isinstance(value, torch.nn.Module) else value).__name__


def describe(value: Any) -> dict[str, Any]:
    """Return what a live object must have in common with the saved one, to be loaded in place."""
    if isinstance(value, torch.optim.Optimizer):
        return {"class": class_name(value), "groups": [len(group["params"]) for group in value.param_groups]}
    return {"class": class_name(value)}


def trained_by(value: Any) -> set[int]:
    """Return the ids of an optimizer's parameters."""
    groups = value.param_groups if isinstance(value, torch.optim.Optimizer) else ()
    return {id(parameter) for group in groups for parameter in group["params"]}
