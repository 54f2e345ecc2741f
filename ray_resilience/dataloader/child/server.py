"""The fork server's own process. It has one thread, imports on request, forks workers, and reports their ends.

Python's forkserver would run the main script again in every worker, could not say which module killed it, and would
leave a stuck worker behind when its parent is killed.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ray_resilience._compat import libc
from ray_resilience._compat.torch import cuda_forks
from ray_resilience.dataloader.child import worker
from ray_resilience.dataloader.ipc import sockets
from ray_resilience.dataloader.ipc.exit_report import ExitReport, kills_for_memory

_PR_SET_PDEATHSIG = 1
_STDERR_TAIL_BYTES = 8192
_STARTED_CUDA = 3
_STARTS_CUDA = "it starts CUDA when imported, after which no forked process can use a GPU"


@dataclass
class _Child:
    pid: int
    status: socket.socket
    stderr: int
    activity_file: int
    kills_before: int
    stderr_tail: bytes = b""

    def relay(self) -> bool:
        """Pass its output on. Return whether there was any."""
        try:
            output = os.read(self.stderr, 1 << 16)
        except BlockingIOError:
            return False
        self.stderr_tail = (self.stderr_tail + output)[-_STDERR_TAIL_BYTES:]
        with contextlib.suppress(OSError):
            os.write(2, output)
        return bool(output)

    def report(self, exit_code: int) -> None:
        while self.relay():
            pass
        activity = os.pread(self.activity_file, worker.ACTIVITY_BYTES, 0).rstrip(b"\0").decode(errors="replace")
        for_memory = exit_code == -signal.SIGKILL and kills_for_memory() > self.kills_before
        with contextlib.suppress(OSError), self.status:
            sockets.send(
                self.status, ExitReport(exit_code, activity, self.stderr_tail.decode(errors="replace"), for_memory)
            )
        sockets.close_all([self.stderr, self.activity_file])


class _Server:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._children: dict[int, _Child] = {}
        self._began_with_cuda = _has_started_cuda()  # Then no module is to blame.
        self._wake_up, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)

    def serve(self, parent: int) -> None:
        """Returning ends this process, and with it the kernel ends every worker."""
        silent: set[int] = set()
        while os.getppid() == parent:
            speakers = {child.stderr: child for child in self._children.values() if child.pid not in silent}
            for descriptor in sockets.ready([self._control.fileno(), self._wake_up, *speakers], 1.0):
                if descriptor == self._wake_up:
                    os.read(descriptor, 4096)
                elif descriptor in speakers:
                    silent |= set() if speakers[descriptor].relay() else {speakers[descriptor].pid}
                else:
                    (command, details), descriptors = sockets.receive(self._control)
                    sockets.send(self._control, self._answer(command, details, descriptors or []))
            for pid in list(self._children):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    silent.discard(pid)
                    self._children.pop(pid).report(os.waitstatus_to_exitcode(status))

    def _answer(self, command: str, details: Any, descriptors: list[int]) -> Any:
        if command == "modules":
            return list(sys.modules)
        return self._preload(*details) if command == "preload" else self._start(details, descriptors)

    def _preload(self, modules: Sequence[str], path: list[str], environment: dict[str, str]) -> str | None:
        """Return what went wrong. A module that spoils this process ends it."""
        sys.path[:] = path
        os.environ.update(environment)  # This process may have begun before its parent had a rank or a GPU.

        def import_all() -> str | None:
            problem = None
            try:
                with cuda_forks.asking_nvml_instead():
                    for module in modules:
                        importlib.import_module(module)
            except Exception as error:  # It may have done its harm first.
                problem = f"{type(error).__name__}: {error}"
            if modules and _in_a_fork(lambda: None) != 0:
                os._exit(1)
            if modules and not self._began_with_cuda and _has_started_cuda():
                print(f"The DataLoader's fork server cannot preload {modules[0]}: {_STARTS_CUDA}.", file=sys.stderr)
                sys.stderr.flush()
                os._exit(_STARTED_CUDA)
            return problem

        # Workers that are running would end with this process, so for their sake try it in a copy first.
        if self._children and (code := _in_a_fork(import_all)) != 0:
            return _STARTS_CUDA if code == _STARTED_CUDA else "it would kill the fork server"
        problem = import_all()
        gc.freeze()  # Or each worker's first collection would copy every page of these modules.
        return problem

    def _start(self, start: worker.WorkerSpec, descriptors: list[int]) -> int:
        status, (stderr, to_stderr), activity_file = descriptors[0], os.pipe(), libc.memfd_create("activity_file")
        kills_before, server = kills_for_memory(), os.getpid()
        if (pid := os.fork()) == 0:
            code = 1
            try:
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                os.dup2(to_stderr, 2)
                self._leave_behind([status, stderr, to_stderr])
                if os.getppid() == server:
                    worker.run(start, descriptors[1:], activity_file)
                    code = 0
            except SystemExit as request:
                code = request.code if isinstance(request.code, int) else 1
            except BaseException:
                traceback.print_exc()
            finally:
                with contextlib.suppress(Exception):
                    sys.stdout.flush()
                os._exit(code)
        sockets.close_all([to_stderr, *descriptors[1:]])
        os.set_blocking(stderr, False)
        self._children[pid] = _Child(pid, socket.socket(fileno=status), stderr, activity_file, kills_before)
        return pid

    def _leave_behind(self, descriptors: list[int]) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._control.close()
        sockets.close_all([self._wake_up, self._waker, *descriptors])
        for child in self._children.values():
            child.status.close()
            sockets.close_all([child.stderr, child.activity_file])


def _has_started_cuda() -> bool:
    """``torch.cuda.is_available()`` does that too, and ``is_initialized()`` does not say so. Only a fork can tell."""
    return cuda_forks.has_started_here() or _in_a_fork(lambda: os._exit(cuda_forks.is_poisoned_fork())) == 1


def _in_a_fork(action: Callable[[], object]) -> int:
    """Return the exit code."""
    if (pid := os.fork()) == 0:
        code = 1
        try:
            action()
            code = 0
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(control: int, parent: int) -> None:
    gc.freeze()
    with contextlib.suppress(EOFError, ConnectionError):
        _Server(socket.socket(fileno=control)).serve(parent)
    os._exit(0)
