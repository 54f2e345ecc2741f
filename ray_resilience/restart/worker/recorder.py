"""Notes what a worker imports, and which variables had changed and which generators had been seeded by then."""

import contextlib
import os
import sys
import sysconfig
from pathlib import PurePath

import torch

from ray_resilience import attempt
from ray_resilience._compat import imports as python_imports
from ray_resilience._compat.torch import import_queries
from ray_resilience.restart.protocol import TENSOR_DEFAULTS, Imports, digest, seed_of
from ray_resilience.restart.seeding import Seeding

_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "lib-dynload")


class Recorder:
    """An entry of ``sys.meta_path`` that finds nothing."""

    def __init__(self, worker: attempt.WorkerAttempt) -> None:
        standard = sysconfig.get_path("stdlib")
        # As they are now: a spare would not know a folder that the training function adds.
        self._libraries = {path for path in sys.path if path == standard or PurePath(path).name in _LIBRARY_FOLDERS}
        self._head_starts = worker.head_starts
        self._first_folder = self._folder = os.getcwd()
        self._environment = dict(python_imports.raw_environment())
        self._asked_for: dict[str, None] = dict.fromkeys(sys.modules)
        self._changes: dict[str, dict[str, str | None]] = {}
        self._seeding, self._seeded = Seeding(), set[str]()
        self._tensor_defaults = import_queries.tensor_defaults()
        sys.meta_path.insert(0, self)
        worker.on_close(lambda: sys.meta_path.remove(self))

    def enter_function(self) -> None:
        self._folder = os.getcwd()

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name not in sys.modules:
            with contextlib.suppress(Exception):  # No import fails on our account.
                self._note(name)

    def _note(self, name: str) -> None:
        if (defaults := import_queries.tensor_defaults()) != self._tensor_defaults:
            self._tensor_defaults = self._changes.setdefault(name, {})[TENSOR_DEFAULTS] = defaults
        if python_imports.raw_environment() != self._environment:
            before, self._environment = self._environment, dict(python_imports.raw_environment())
            changed = {key for key, _ in before.items() ^ self._environment.items()}
            self._changes.setdefault(name, {}).update(
                {os.fsdecode(key): digest(self._environment.get(key)) for key in changed}
            )
        if seeded := self._seeding.seeded() - self._seeded:
            self._seeded |= seeded
            self._changes.setdefault(name, {}).update(dict.fromkeys(map(seed_of, seeded), "seeded"))
        # A name may be looked up long before it is imported. Its changes keep their earlier place too.
        if name not in self._changes:
            self._asked_for.pop(name, None)
        self._asked_for[name] = None

    def imports(self) -> Imports:
        loaded = dict(sys.modules)
        is_library = {name: self._is_library(name, module) for name, module in loaded.items() if "." not in name}
        modules: list[str] = []
        variables: dict[int, dict[str, str | None]] = {}
        for name in list(self._asked_for):
            if changes := self._changes.get(name):
                variables.setdefault(len(modules), {}).update(changes)
            if is_library.get(name.partition(".")[0]) and python_imports.real_name(loaded.get(name)) == name:
                modules.append(name)
        own = {name for name, answer in is_library.items() if answer is False}
        folder = None if self._folder == self._first_folder else self._folder
        has_cuda = torch.cuda.device_count() > 0  # Through NVML. is_available() would start CUDA in a job that has not.
        return Imports(tuple(modules), frozenset(own), variables, folder, has_cuda, dict(self._head_starts))

    def _is_library(self, name: str, module: object) -> bool | None:
        """None for what was never imported from a file."""
        if module is None:
            return False  # The user keeps it from being imported.
        if name == __name__.partition(".")[0] or name in sys.builtin_module_names:
            return True
        if name == "__main__" or python_imports.real_name(module) != name:
            return None
        folders = python_imports.folders_of(module)
        return all(map(self._holds_libraries, folders)) if folders else None

    def _holds_libraries(self, folder: str) -> bool:
        """A library may add a folder of its own to the path, as setuptools does."""
        return any(PurePath(folder).is_relative_to(library) for library in self._libraries)


def module_count() -> int:
    """Called by the controller."""
    return len(sys.modules) + sum(map(len, list(attempt.current().head_starts.values())))


def imports() -> Imports:
    """Called by the controller."""
    return attempt.current().get(Recorder).imports()
