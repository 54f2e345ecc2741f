"""The ``multiprocessing_context`` of a protected loader: the queues, event and processes that torch asks it for."""

import collections
import contextlib
import errno
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.context import BaseContext
from typing import Any

import cloudpickle
import torch

from ray_resilience._compat.ray import client as ray_client
from ray_resilience._compat.torch import loader as torch_loader
from ray_resilience.dataloader.child import worker
from ray_resilience.dataloader.ipc import batch, sockets
from ray_resilience.dataloader.ipc.dataset import SerializedDataset
from ray_resilience.dataloader.ipc.exit_report import ExitReport
from ray_resilience.dataloader.parent import checks
from ray_resilience.dataloader.parent.launcher import launcher
from ray_resilience.errors import LoaderError

_EXIT_REPORT_S = 5.0
# How soon a thread that waits for batches notices a message from its own process.
_LOCAL_MESSAGE_S = 0.05


class SafeContext(BaseContext):
    """Holds no resources, so loaders may be copied and rebuilt with it."""

    _name = "forkserver"

    def __init__(self, preload: Sequence[str], prefetch_factor: int) -> None:
        self.preload, self.prefetch_factor = tuple(preload), prefetch_factor

    def Queue(self) -> "_Queue":  # type: ignore[override]
        return _Queue()

    def Event(self) -> "_Done":  # type: ignore[override]
        return _Done()

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> "_Process":
        return _Process(self, target, args)


class _Line:
    """The socket to one worker."""

    def __init__(self, socket_: socket.socket, dataset: SerializedDataset, batches_in_flight: int) -> None:
        self.socket, self._classes, self._batches_in_flight = socket_, dataset.classes, batches_in_flight
        self.has_hung_up = self.is_dismissed = False
        self._sending = threading.RLock()

    def send(self, kind: str, content: bytes | None = None) -> None:
        with self._sending, contextlib.suppress(OSError):  # Its death is reported where batches are awaited.
            sockets.send(self.socket, (kind, content))

    def receive(self) -> Callable[[], Any]:
        """Return the call that unpickles the batch. Its errors are the user's, while those here mean a dead worker."""
        received, descriptors = sockets.receive(self.socket)
        launcher.note_in_use(received.modules)
        files = self._files_of(received, descriptors or []) if received.sizes else []
        for shortage in received.shortages:
            checks.warn_of_shortage(shortage, sum(received.sizes) + len(received.pickled), self._batches_in_flight)
        return lambda: batch.deserialize(received, files, self._classes)

    def _files_of(self, received: batch.SerializedBatch, descriptors: list[int]) -> list[torch.Tensor]:
        try:
            files = [
                batch.map_file(descriptor, size) for descriptor, size in zip(descriptors, received.sizes, strict=True)
            ]
            self.send(worker.RECEIVED)
            return files
        except (RuntimeError, ValueError):
            received.shortages.add("descriptors")
        finally:
            sockets.close_all(descriptors)
        self.send(worker.STREAM_IT)
        files = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in received.sizes]
        for file in files:
            sockets.receive_into(self.socket, file.numpy())
        return files


class _Queue:
    """One worker's tasks or all workers' results, as ``_Process`` finds it used."""

    def __init__(self) -> None:
        self.to_worker: _Line | None = None
        self.from_workers: collections.deque[_Line] = collections.deque()
        self.dataset: SerializedDataset | None = None
        self._from_this_process: collections.deque[Any] = collections.deque()

    def put(self, message: Any) -> None:
        if self.to_worker is not None:
            self.to_worker.is_dismissed |= message is None
            self.to_worker.send(worker.TASK, cloudpickle.dumps(message))
        else:
            self._from_this_process.append(message)

    def get(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while not self._from_this_process:
            lines = {line.socket.fileno(): line for line in self.from_workers}
            if ready := sockets.ready(list(lines), min(_LOCAL_MESSAGE_S, deadline - time.monotonic())):
                line = lines[ready[0]]
                self.from_workers.remove(line)
                try:
                    deserialize = line.receive()
                except (EOFError, ConnectionError):
                    line.has_hung_up = True
                    if line.is_dismissed:
                        continue
                    raise queue.Empty from None  # torch then asks each worker whether it is alive.
                self.from_workers.append(line)
                return deserialize()
            if time.monotonic() >= deadline:
                raise queue.Empty
        return self._from_this_process.popleft()

    def cancel_join_thread(self) -> None:
        """There is no thread."""

    def close(self) -> None:
        if self.to_worker is not None:
            self.to_worker.socket.close()


class _Done:
    def __init__(self) -> None:
        self.lines: list[_Line] = []
        self._is_set = False

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        for line in self.lines:
            line.send(worker.DONE)


class _Process:
    daemon = True

    def __init__(self, context: SafeContext, target: Callable[..., None], args: tuple[Any, ...]) -> None:
        self.pid = 0
        self._context, self._target, self._args = context, target, torch_loader.WorkerArguments(target, args)
        self._exit_report: ExitReport | None = None

    def start(self) -> None:
        try:
            self._start()
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            raise LoaderError(f"Cannot start {self._name}. {checks.about_descriptors()}") from error

    def is_alive(self) -> bool:
        """Raises for a worker that has died on duty. torch's own error would say that the details are lost."""
        self.join(_EXIT_REPORT_S if self._line.has_hung_up else 0)
        if self._exit_report is not None and not self._args.done.is_set() and not self._line.is_dismissed:
            raise LoaderError(self._exit_report.describe(f"{self._name} (pid {self.pid})")) from None
        return self._exit_report is None

    def join(self, timeout: float | None = None) -> None:
        if self._exit_report is None and sockets.ready([self._status.fileno()], timeout):
            try:
                self._exit_report = sockets.receive(self._status)[0]
            except (EOFError, ConnectionError):
                self._exit_report = ExitReport(exit_code=None)
            self._status.close()

    def terminate(self) -> None:
        self.join(0)
        if self._exit_report is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    @property
    def _name(self) -> str:
        return f"DataLoader worker {self._args.worker_id} of {checks.who()}"

    def _start(self) -> None:
        args = self._args
        dataset = args.results.dataset = args.results.dataset or SerializedDataset(args.shared_parts)
        if args.worker_id == args.num_workers - 1:
            args.results.dataset = None
        launcher.note_in_use([*dataset.modules, self._target.__module__])
        start = worker.WorkerSpec(
            loop=cloudpickle.dumps((self._target, args.without_shared_parts()), pickle.HIGHEST_PROTOCOL),
            spans=dataset.spans,
            environment={**os.environ, **ray_client.environment_for_children()},
            directory=os.getcwd(),
            path=list(sys.path),
            arguments=list(sys.argv),
            authkey=bytes(multiprocessing.current_process().authkey),
            default_dtype=torch.get_default_dtype(),
        )
        (ours, theirs), (self._status, their_status) = sockets.pair(), sockets.pair()
        with theirs, their_status:
            descriptors = [their_status.fileno(), theirs.fileno(), *dataset.descriptors]
            if len(descriptors) > sockets.MAX_DESCRIPTORS:
                raise LoaderError("The dataset holds too many objects in shared memory. Join them into fewer tensors.")
            self.pid = launcher.start_worker(start, descriptors, self._context.preload)
        self._line = args.tasks.to_worker = _Line(ours, dataset, args.num_workers * self._context.prefetch_factor + 2)
        args.results.from_workers.append(self._line)
        args.done.lines.append(self._line)
