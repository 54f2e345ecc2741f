"""Looks at a worker that no longer answers, from another process on its node."""

import contextlib
import faulthandler
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from ray_resilience.hangs import stacks
from ray_resilience.hangs.reading import Frame

_DUMP_S = 0.3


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

    def examine(self, thread_id: int) -> tuple[str, list[Frame]]:
        """Return why it is silent, and where that thread is if that can be had."""
        with contextlib.suppress(psutil.Error, OSError):
            process = self._find()
            if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return f"process {self.pid} is stopped; last seen", []
            if self.dump_file is not None:
                process.send_signal(self.dump_signal)
                time.sleep(_DUMP_S)
                if stack := stacks.parse_dump(Path(f"/proc/{self.pid}/fd/{self.dump_file}").read_text(), thread_id):
                    return f"process {self.pid} is holding the GIL", stack
        return "", []

    def kill(self) -> None:
        """Ray would ask it politely, and wait."""
        with contextlib.suppress(psutil.Error):
            self._find().kill()


def prepare_this_process() -> Process:
    """``faulthandler`` writes stacks from a signal handler, with no need of the GIL."""
    dump_file, dump_signal = None, 0
    if sys.platform == "linux":
        dump_file, dump_signal = os.memfd_create("stacks"), signal.SIGRTMIN + 7
        faulthandler.register(dump_signal, dump_file, all_threads=True)
    return Process(os.getpid(), psutil.Process().create_time(), dump_file, dump_signal)
