"""Looks at a worker that no longer answers, from another process on its node."""

import contextlib
import faulthandler
import os
import re
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from ray_resilience.hangs import stacks
from ray_resilience.hangs.reading import Frame

_DUMP_S = 5.0
_QUIET_S = 0.2
_dump_file: int | None = None


@dataclass(frozen=True)
class Process:
    """The time of its start tells it from a later process with the same id."""

    pid: int
    started: float
    dump_file: int | None
    dump_signal: int

    def _find(self) -> psutil.Process:
        process = psutil.Process(self.pid)
        if abs(process.create_time() - self.started) > 1:
            raise psutil.NoSuchProcess(self.pid)
        return process

    def examine(self) -> tuple[str, list[Frame]]:
        """Return why it is silent and where its training thread is. Either is empty if it cannot be had."""
        with contextlib.suppress(psutil.Error, OSError):
            process = self._find()
            if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return f"process {self.pid} is stopped", []
            if self.dump_file is not None and (stack := self._training_stack(process)) is not None:
                return f"process {self.pid} is holding the GIL", stack
        return "", []

    def _training_stack(self, process: psutil.Process) -> list[Frame] | None:
        """Return None if no dump comes. A dump has no end mark, and is written a few bytes at a time."""
        with Path(f"/proc/{self.pid}/fd/{self.dump_file}").open(errors="replace") as file:
            threads = re.findall(r"(?m)^Training on (\d+)$", file.read())
            process.send_signal(self.dump_signal)
            dump, deadline = "", time.monotonic() + _DUMP_S
            while time.monotonic() < deadline:
                time.sleep(_QUIET_S)
                dump += (more := file.read())
                stack = stacks.parse_dump(dump, int(threads[-1])) if threads else []
                if not more and dump.endswith("\n") and (stack or not threads):
                    break
        return stack if dump else None

    def kill(self) -> None:
        """Ray would ask it politely, and wait."""
        with contextlib.suppress(psutil.Error):
            self._find().kill()


def prepare_this_process() -> Process:
    """``faulthandler`` writes stacks from a signal handler, with no need of the GIL."""
    global _dump_file
    dump_signal = 0
    if sys.platform == "linux":
        _dump_file, dump_signal = os.memfd_create("stacks"), signal.SIGRTMIN + 7
        faulthandler.register(dump_signal, _dump_file, all_threads=True)
    return Process(os.getpid(), psutil.Process().create_time(), _dump_file, dump_signal)


def mark_training_thread() -> None:
    """Name this thread beside the dumps: the process may freeze before anyone has asked it."""
    if _dump_file is not None:
        os.write(_dump_file, f"\nTraining on {threading.get_ident()}\n".encode())
