"""Deadlines for a local disk. A call into a file system cannot be interrupted, so it is watched from another thread.

Time is counted in ticks. A process that was stopped, or whose GIL was held, then does not blame its disk.
"""

import contextlib
import os
import stat
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ray_resilience.errors import DiskTimeoutError
from ray_resilience.threads import finishes, in_background

Result = TypeVar("Result")

_TICKS = 20
_SHORTEST_S = 10.0


@dataclass(eq=False)
class _Call:
    path: Path
    started: float


_calls: set[_Call] = set()


def for_disks(timeout_s: float) -> float:
    """Shorter than the wait of the other ranks, so that the error names the disk and not only its rank."""
    return max(0.8 * timeout_s, _SHORTEST_S)


@contextlib.contextmanager
def blocking_on(path: Path) -> Iterator[None]:
    """Mark one short use of the disk, for ``run`` to watch."""
    call = _Call(path, time.monotonic())
    _calls.add(call)
    try:
        yield
    finally:
        _calls.discard(call)


def run(root: Path, timeout_s: float, function: Callable[..., Result], *args: Any) -> Result:
    """Run a function for as long as it takes, unless one of its ``blocking_on`` blocks below ``root`` stands still."""
    started, ages = time.monotonic(), dict[_Call, int]()
    future = in_background(function, *args)
    while not finishes(future, timeout_s / _TICKS):
        own = (call for call in _calls.copy() if call.started >= started and call.path.is_relative_to(root))
        ages = {call: ages.get(call, 0) + 1 for call in own}
        if stuck := next((call for call, age in ages.items() if age > _TICKS), None):
            raise _stalled(stuck.path, timeout_s)
    return future.result()


def sizes_below(folder: Path) -> dict[str, int]:
    """Return each file's size, or -1 for a pipe or a device, on which opening can block."""
    sizes = {}
    for parent, _, files in os.walk(folder):
        for path in (os.path.join(parent, file) for file in files):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                sizes[path] = status.st_size if stat.S_ISREG(status.st_mode) else -1
    return sizes


@dataclass(eq=False)
class _Write:
    folder: Path
    only_writes: bool
    sizes: dict[str, int] | None = None
    still_ticks: int = 0


class Monitor:
    """Watches a worker's disk on behalf of code that marks no calls: torch's, the Trainer's and the user's."""

    def __init__(self, root: Path, timeout_s: float, on_stall: Callable[[DiskTimeoutError], None]) -> None:
        self._root, self._timeout_s, self._on_stall = root, timeout_s, on_stall
        self._writes: set[_Write] = set()
        self._stopped = threading.Event()
        in_background(self._watch)

    def stop(self) -> None:
        self._stopped.set()

    @contextlib.contextmanager
    def writing(self, folder: Path, only_writes: bool) -> Iterator[None]:
        """Expect the folder to grow. A block that does other things too may pause, as long as the disk answers."""
        write = _Write(folder, only_writes)
        self._writes.add(write)
        try:
            yield
        finally:
            self._writes.discard(write)

    def _watch(self) -> None:
        while not self._stopped.wait(self._timeout_s / _TICKS):
            try:
                run(self._root, self._timeout_s, self._look)
            except DiskTimeoutError as error:
                return self._on_stall(error)

    def _look(self) -> None:
        probe = self._root / f".{uuid.uuid4().hex}.part"
        with contextlib.suppress(OSError), blocking_on(self._root):  # An error is an answer. The next write has it too.
            try:
                probe.write_bytes(b"?")
            finally:
                probe.unlink()
        for write in self._writes.copy():
            with blocking_on(write.folder):
                sizes = sizes_below(write.folder)
            write.sizes, write.still_ticks = sizes, write.still_ticks + 1 if sizes == write.sizes else 0
            special = next((path for path, size in sizes.items() if size < 0), None)
            if write.still_ticks >= _TICKS and (write.only_writes or special):
                raise _stalled(special or write.folder, self._timeout_s)


def _stalled(path: Path | str, timeout_s: float) -> DiskTimeoutError:
    return DiskTimeoutError(
        f"The disk of local_dir has not answered for {timeout_s:g} s ({path}). Check that disk and its mount, or set "
        "local_dir to another. If it is only slow, raise timeout_s."
    )
