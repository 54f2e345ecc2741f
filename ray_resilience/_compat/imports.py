"""Private parts of Python's import system and of ``os.environ``."""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ExtensionFileLoader
from typing import Any

from ray_resilience._compat.patches import patch

_ON_THE_WAY = {__name__, "os", "collections.abc", "_collections_abc"}
# They copy the environment for a program that describes the machine.
_PASS_IT_ON = {"platform", "ctypes.util"}


def raw_environment() -> Mapping[bytes, bytes]:
    """A live view. Comparing it costs microseconds, and counts as no read."""
    environment: Any = os.environ
    return environment._data


def on_variable_read(
    note_read: Callable[[str], None], note_listing: Callable[[bool], None], undo: contextlib.ExitStack
) -> None:
    """Tell of each variable that Python code asks for by name, and of each listing, with whether it is a copy."""
    kind: Any = type(os.environ)
    get, iterate, keys = kind.__getitem__, kind.__iter__, kind.keys

    def noting_get(environment: Any, key: Any) -> Any:
        if sys._getframe(1).f_code.co_name != "__iter__" and not _is_passed_on():
            note_read(os.fsdecode(key))
        return get(environment, key)

    def noting_iterate(environment: Any) -> Iterator[Any]:
        note_listing(False)
        return iterate(environment)

    def noting_keys(environment: Any) -> Any:
        # dict() and copy() come this way, without naming the method.
        note_listing("keys" not in sys._getframe(1).f_code.co_names and not _is_passed_on())
        return keys(environment)

    patch(kind, "__getitem__", noting_get, undo)
    patch(kind, "__iter__", noting_iterate, undo)
    patch(kind, "keys", noting_keys, undo)


def on_variable_write(note: Callable[[str], None], undo: contextlib.ExitStack) -> None:
    kind: Any = type(os.environ)

    def noting(write: Callable[..., None]) -> Callable[..., None]:
        def call(environment: Any, key: Any, *value: Any) -> None:
            note(os.fsdecode(key))
            write(environment, key, *value)

        return call

    for name in ("__setitem__", "__delitem__"):
        patch(kind, name, noting(getattr(kind, name)), undo)


def _is_passed_on() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in _ON_THE_WAY:
        frame = frame.f_back
    return frame.f_globals.get("__name__") in _PASS_IT_ON


def around_imports(
    context: Callable[[str], contextlib.AbstractContextManager[None]], undo: contextlib.ExitStack
) -> None:
    """Enter ``context(name)`` for each module that is loaded, or that ``import_module`` is asked for."""
    bootstrap: Any = vars(importlib)["_bootstrap"]
    load = bootstrap._find_and_load

    def load_within(name: str, *args: Any) -> Any:
        with context(name):
            return load(name, *args)

    patch(bootstrap, "_find_and_load", load_within, undo)


def real_name(module: object) -> str | None:
    """Return the name that a module was imported under. It may stand in ``sys.modules`` under others too."""
    return getattr(_spec_of(module), "name", None)


def is_native_library(module: object) -> bool:
    """An extension module that is not Python's own."""
    spec = _spec_of(module)
    return isinstance(getattr(spec, "loader", None), ExtensionFileLoader) and "lib-dynload" not in spec.origin


def folders_of(module: object) -> set[str]:
    """Return the entries of ``sys.path`` that a top-level module came from."""
    spec = _spec_of(module)
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return {os.path.dirname(place) for place in places}


def _spec_of(module: object) -> Any:
    # Any ordinary look at a lazy module would import it.
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(module, "__spec__")
    return None
