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

from ray_resilience._compat import libc
from ray_resilience.hangs import stacks
from ray_resilience.hangs.status import STILL_STARTING, Frame

_DUMP_S = 5.0
_QUIET_S = 0.2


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
            if self.dump_file is not None:
                return self._ask_for_a_dump(process)
        return "", []

    def _ask_for_a_dump(self, process: psutil.Process) -> tuple[str, list[Frame]]:
        """A dump has no end mark, and is written a few bytes at a time."""
        with Path(f"/proc/{self.pid}/fd/{self.dump_file}").open(errors="replace") as file:
            phase, thread = re.findall(r"(?m)^(Starting|Training) on (\d+)$", file.read())[-1]
            process.send_signal(self.dump_signal)
            dump, stack, deadline = "", [], time.monotonic() + _DUMP_S
            while time.monotonic() < deadline:
                time.sleep(_QUIET_S)
                dump += (more := file.read())
                if (stack := stacks.parse_dump(dump, int(thread))) and not more and dump.endswith("\n"):
                    break
        condition = STILL_STARTING if phase == "Starting" else "is holding the GIL"
        return (f"process {self.pid} {condition}", stack) if dump else ("", [])

    def kill(self) -> None:
        """Ray would ask it politely, and wait."""
        with contextlib.suppress(psutil.Error):
            self._find().kill()


class StackDumps:
    """In the worker. ``faulthandler`` writes stacks from a signal handler, with no need of the GIL.

    Attributes:
        process: What another process needs to ask for them.
    """

    def __init__(self) -> None:
        self._file, dump_signal = None, 0
        if sys.platform == "linux":
            self._file, dump_signal = libc.memfd_create("stacks"), signal.SIGRTMIN + 7
            faulthandler.register(dump_signal, self._file, all_threads=True)
        self.process = Process(os.getpid(), psutil.Process().create_time(), self._file, dump_signal)
        self._mark_this_thread("Starting")

    def mark_training_thread(self) -> None:
        self._mark_this_thread("Training")

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            faulthandler.unregister(self.process.dump_signal)
            os.close(file)

    def _mark_this_thread(self, phase: str) -> None:
        """Name it beside the dumps: the process may freeze before anyone has asked it."""
        if self._file is not None:
            os.write(self._file, f"\n{phase} on {threading.get_ident()}\n".encode())
