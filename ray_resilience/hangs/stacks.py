"""Reads a thread's Python stack, and finds the user's line in it."""

import os
import re
import sysconfig
import types
from collections.abc import Iterator, Sequence

from ray_resilience.hangs.status import Frame

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_OWN_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = re.compile(r"/(?:site|dist)-packages/([^/]+)")
_FRAMEWORKS = {"ray", "ray_resilience", "torch", "torchdata", "transformers", "accelerate", "deepspeed", "peft", "trl"}


def frames_from(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def summarise(frames: Sequence[types.FrameType]) -> list[Frame]:
    return [Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames]


def users_frame(stack: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame outside all libraries, or else outside the frameworks: user code may be installed."""
    installed = None
    for frame in stack:
        if package := _INSTALLED.search(frame.file):
            installed = installed or (None if package[1] in _FRAMEWORKS else frame)
        elif not frame.file.startswith((_STANDARD_LIBRARY, _OWN_PACKAGE, "<frozen", "<@")):
            return frame
    return installed


def parse_dump(dump: str, thread_id: int) -> list[Frame]:
    """Return one thread's stack from a dump of ``faulthandler``."""
    section = re.findall(rf"hread 0x0*{thread_id:x}\b.*\n((?:  .*\n)*)", dump)
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', section[-1]) if section else []
    return [Frame(file, int(line), function) for file, line, function in found]
