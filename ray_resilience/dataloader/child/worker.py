"""A loader worker's process: runs torch's own loop, with queues that lead to its parent's socket."""

import errno
import faulthandler
import multiprocessing
import os
import pickle
import queue
import socket
import sys
import threading
from dataclasses import dataclass
from typing import Any

import torch

from ray_resilience._compat.torch import loader as torch_loader
from ray_resilience.dataloader.ipc import dataset, sockets
from ray_resilience.dataloader.ipc.batch import BatchSerializer, SerializedBatch

ACTIVITY_BYTES = 600
TASK, DONE, RECEIVED, STREAM_IT = "task", "done", "received", "stream it"

SMALL_THREAD_POOLS = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS"), "1"),
    **dict.fromkeys(("RAYON_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "NUMBA_NUM_THREADS"), "1"),
    "TOKENIZERS_PARALLELISM": "false",
}


@dataclass(frozen=True)
class WorkerSpec:
    """What a fork would have inherited. ``loop`` is the pickled function and this worker's own arguments."""

    loop: bytes
    spans: list[tuple[int, int]]
    environment: dict[str, str]
    directory: str
    path: list[str]
    arguments: list[str]
    authkey: bytes
    default_dtype: torch.dtype


def run(start: WorkerSpec, descriptors: list[int], activity_file: int) -> None:
    """``descriptors`` are the socket to the parent, then the dataset's."""
    faulthandler.enable(all_threads=True)
    os.environ.clear()
    os.environ.update({**start.environment, **SMALL_THREAD_POOLS})
    os.chdir(start.directory)
    sys.path[:], sys.argv[:] = start.path, start.arguments
    multiprocessing.current_process().authkey = start.authkey
    torch.set_default_dtype(start.default_dtype)
    parent = _Parent(socket.socket(fileno=descriptors[0]), activity_file)
    parts, classes = dataset.load(descriptors[1:], start.spans)
    parent.serializer = BatchSerializer(classes)
    torch_loader.prepare_worker(parent.serializer.allocate, after_signal_handlers=_report_crashes)
    function, arguments = pickle.loads(start.loop)
    function(
        *torch_loader.with_shared_parts(function, arguments, parts, tasks=parent, results=parent, done=parent.done)
    )


def _report_crashes() -> None:
    faulthandler.disable()
    faulthandler.enable(all_threads=True)


class _Parent:
    """Stands for both of the loop's queues."""

    serializer: BatchSerializer

    def __init__(self, socket_: socket.socket, activity_file: int) -> None:
        self.done = threading.Event()
        self._socket, self._activity_file = socket_, activity_file
        self._tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._acknowledgements: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[tuple[SerializedBatch, list[int]]] = queue.SimpleQueue()
        self._known_modules = set(sys.modules)
        for work in (self._listen, self._deliver):
            threading.Thread(target=self._until_the_parent_goes, args=(work,), daemon=True).start()

    def get(self, timeout: float) -> Any:
        task = pickle.loads(self._tasks.get(timeout=timeout))
        self._note(torch_loader.describe_task(task))
        return task

    def put(self, message: Any) -> None:
        # Here and not in a thread, where a batch that cannot be pickled would vanish and leave the parent waiting.
        batch, descriptors = self.serializer.serialize(message)
        if len(sys.modules) != len(self._known_modules):
            batch.modules = [
                name
                for name, module in sys.modules.copy().items()
                if name not in self._known_modules and getattr(module, "__spec__", None)
            ]
            self._known_modules = set(sys.modules)
        self._outbox.put((batch, descriptors))
        self._note("it had no samples in hand")

    def cancel_join_thread(self) -> None:
        """Nothing waits for the outbox at exit."""

    close = cancel_join_thread

    def _note(self, text: str) -> None:
        os.pwrite(self._activity_file, text.encode()[:ACTIVITY_BYTES].ljust(ACTIVITY_BYTES, b"\0"), 0)

    def _until_the_parent_goes(self, work: Any) -> None:
        try:
            while True:
                work()
        except (EOFError, ConnectionError):
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)

    def _listen(self) -> None:
        kind, content = sockets.receive(self._socket)[0]
        if kind == TASK:
            self._tasks.put(content)
        elif kind == DONE:
            self.done.set()
        else:
            self._acknowledgements.put(kind)

    def _deliver(self) -> None:
        batch, descriptors = self._outbox.get()
        try:
            sockets.send(self._socket, batch, descriptors)
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                raise
            sockets.send(self._socket, batch)
        # A parent without room for the descriptors loses them, so they stay open here until it has answered.
        if descriptors and self._acknowledgements.get() == STREAM_IT:
            for descriptor, size in zip(descriptors, batch.sizes, strict=True):
                sent = 0
                while sent < size:
                    sent += os.sendfile(self._socket.fileno(), descriptor, sent, size - sent)
        sockets.close_all(descriptors)
