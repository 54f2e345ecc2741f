"""Finds the modules, optimizers and the like that lie inside a value, such as the fields of a dataclass."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ray_resilience._compat import torch_checkpoint
from ray_resilience.checkpoint.state import entries, traversal
from ray_resilience.checkpoint.state.entries import Entry
from ray_resilience.checkpoint.state.traversal import ATOMS, Found, key_of


@dataclass
class Contents:
    tensors: list[Found] = field(default_factory=list)
    objects: dict[str, Found] = field(default_factory=dict)
    """Each becomes an entry of its own, and is loaded in place."""
    holders: dict[str, Any] = field(default_factory=dict)
    """The user's objects on the way to those. They get their attributes in place."""
    classes: set[type] = field(default_factory=set)


def contents_of(entry: Entry, value: Any, known: set[int]) -> Contents:
    """Search what ``entry.get()`` returned. The objects in ``known`` are entries of the state already."""
    contents, seen = Contents(), set(known)

    def is_wanted(item: Any) -> bool:
        contents.classes.add(type(item))
        return isinstance(item, torch.Tensor) or (
            type(item) not in (dict, list, tuple) and entries.is_held_object(item)
        )

    for found in traversal.walk(value, entry.path, is_wanted):
        if isinstance(found.value, torch.Tensor):
            contents.tensors.append(found)
        elif entry.kind == "value":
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
    settings = {"settings": _settings_of(value)} if isinstance(value, torch.nn.Module) else {}
    return {"class": class_name(value), **settings}


def _settings_of(module: torch.nn.Module) -> dict[str, dict[str, Any]]:
    """Return each submodule's plain public attributes, which are part of its holder but not of ``state_dict()``."""
    return {
        name: {key: value for key, value in vars(part).items() if not key.startswith("_") and _is_setting(value)}
        for name, part in torch_checkpoint.unwrapped(module).named_modules()
        if not type(part).__module__.startswith(("torch.distributed", "torch.nn.parallel", "torch._dynamo"))
    }


def _is_setting(value: Any) -> bool:
    if type(value) is dict:
        return ATOMS.issuperset(map(type, [*value, *value.values()]))
    return type(value) in ATOMS or (type(value) in (list, tuple) and ATOMS.issuperset(map(type, value)))


def apply_settings(module: torch.nn.Module, settings: dict[str, dict[str, Any]]) -> None:
    for name, part in torch_checkpoint.unwrapped(module).named_modules():
        vars(part).update(settings.get(name, {}))
