"""This process's fork server: starting it, choosing what it preloads, and asking it for workers."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from ray_resilience import attempt
from ray_resilience.dataloader.child.worker import SMALL_THREAD_POOLS, WorkerSpec
from ray_resilience.dataloader.ipc import sockets
from ray_resilience.errors import LoaderError
from ray_resilience.log import warn_once

FORK_SAFE_PACKAGES = frozenset(
    {
        *("PIL", "accelerate", "albumentations", "cv2", "datasets", "h5py", "huggingface_hub", "librosa", "numpy"),
        *("pandas", "pyarrow", "safetensors", "scipy", "skimage", "sklearn", "soundfile", "timm", "tokenizers"),
        *("torch", "torchaudio", "torchdata", "torchvision", "transformers", "webdataset"),
    }
)
"""Slow to import and safe to fork. Only those parts of them are preloaded that a loader really uses."""

_ANSWER_S = 300.0
_STOP_S = 2.0
_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; from ray_resilience.dataloader.child import server; "
    "server.main(int(sys.argv[1]), int(sys.argv[2]))"
)


class _Launcher:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._server: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._owner = os.getpid()
        self._in_use: dict[str, None] = {}
        self._loaded: set[str] = set()
        self._refused: set[str] = set()
        self._is_ahead = self._has_news = False

    def warm_up(self) -> None:
        """Start the server unless it runs. It imports torch while the caller goes on."""
        with self._lock:
            is_running = self._server is not None and self._owner == os.getpid() and self._server.poll() is None
            if not is_running:
                self._start_server()
            if self._is_ahead or not is_running:
                assert self._server is not None and self._control is not None
                attempt.on_close(functools.partial(self._stop, self._server, self._control))
                self._is_ahead, self._has_news = False, True

    def start_ahead(self, modules: Sequence[str]) -> None:
        """In a spare: start the server that its attempt will use."""
        with self._lock:
            self._start_server()
            self._is_ahead = True
            with contextlib.suppress(EOFError):  # The attempt then starts another.
                self._ask_to_preload(modules)

    def _start_server(self) -> None:
        ours, theirs = sockets.pair()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)],
                env={**os.environ, **SMALL_THREAD_POOLS},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._control, self._owner, self._loaded = ours, os.getpid(), set()

    def _stop(self, server: subprocess.Popen[bytes], control: socket.socket) -> None:
        """Its workers end with it. The kill comes first, since a thread that waits for an answer holds the lock."""
        server.kill()
        server.wait(_STOP_S)
        with self._lock:
            control.close()
            self._in_use.clear()
            self._refused.clear()

    def note_in_use(self, modules: Iterable[str]) -> None:
        self._in_use.update((name, None) for name in modules if name.partition(".")[0] in FORK_SAFE_PACKAGES)

    def start_worker(self, start: WorkerSpec, descriptors: Sequence[int], preload: Sequence[str]) -> int:
        with self._lock:
            try:
                self._preload(preload)
                if self._has_news and (worker := attempt.current_or_none()) is not None:
                    worker.head_starts[f"{__name__}:launcher.start_ahead"] = frozenset(self._ask("modules", None))
                    self._has_news = False
                return int(self._ask("start", start, descriptors))
            except EOFError:
                raise LoaderError(
                    "The DataLoader's fork server ended, although it had imported nothing but torch. Its output is "
                    "in this process's log. Look for a shortage of memory or of processes on the node."
                ) from None

    def _preload(self, extra: Sequence[str]) -> None:
        while True:
            self.warm_up()
            groups: dict[str, list[str]] = {name: [name] for name in extra}
            for name in list(self._in_use):
                groups.setdefault(name.partition(".")[0], []).append(name)
            todo = [
                (label, names)
                for label, names in groups.items()
                if label not in self._refused and set(names) - self._loaded
            ]
            if not todo:
                return
            label, names = todo[0]
            self._ask_to_preload([])  # A server that cannot even start is no module's fault.
            try:
                problem = self._ask_to_preload(names)
            except EOFError:
                problem = "it killed the fork server, made it hang, or started CUDA"
            self._loaded.update(names)
            self._has_news = True
            if problem:
                self._refused.add(label)
                warn_once(f"DataLoader workers start without preloading {label}: {problem}.")

    def _ask_to_preload(self, modules: Sequence[str]) -> Any:
        return self._ask("preload", (modules, sys.path, {**os.environ, **SMALL_THREAD_POOLS}))

    def _ask(self, command: str, details: Any, descriptors: Sequence[int] = ()) -> Any:
        assert self._server is not None and self._control is not None
        try:
            sockets.send(self._control, (command, details), descriptors)
            if not sockets.ready([self._control.fileno()], _ANSWER_S):
                raise EOFError
            return sockets.receive(self._control)[0]
        except BaseException as error:  # Also after Ctrl-C: its late answer would be taken for the next one's.
            self._server.kill()
            self._server.wait()
            if isinstance(error, ConnectionError):
                raise EOFError from error
            raise


launcher = _Launcher()
