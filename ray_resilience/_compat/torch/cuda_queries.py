"""Lets a thread that does not train ask CUDA about events, with no new context and no harm to a graph capture."""

import contextlib
import ctypes
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ray_resilience._compat.patches import patch

_RELAXED_CAPTURE_MODE = 2


class Captures:
    """This process's captures of CUDA graphs. torch can only say whether the asking thread's stream is in one.

    Attributes:
        ended_ns: When the last one ended, on the flight recorder's clock. Zero if there has been none.
        groups: Those with a collective in a graph. A capture counts as an operation, and a replay does not.
    """

    def __init__(self) -> None:
        self.ended_ns = 0
        self.groups: frozenset[str] = frozenset()
        self._lock = threading.RLock()
        self._open: weakref.WeakKeyDictionary[Any, Mapping[str, int]] = weakref.WeakKeyDictionary()
        self._followed: set[type] = set()
        self._hooks = contextlib.ExitStack()

    def follow(self, graph_class: Any, counters: Callable[[], Mapping[str, int]]) -> None:
        if graph_class in self._followed:
            return
        self._followed.add(graph_class)
        begin, end = graph_class.capture_begin, graph_class.capture_end

        def close(graph: Any) -> None:
            with self._lock:
                if (before := self._open.pop(graph, None)) is not None:
                    self.groups |= {group for group, count in counters().items() if count != before.get(group, 0)}
                    self.ended_ns = time.time_ns()

        @functools.wraps(begin)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            with self._lock:
                self._open[graph] = counters()
            try:
                return begin(graph, *args, **kwargs)
            except BaseException:
                close(graph)
                raise

        def closing(method: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(method)
            def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
                try:
                    return method(graph, *args, **kwargs)
                finally:
                    close(graph)

            return capture_end

        hooks = {"capture_begin": capture_begin, "capture_end": closing(end)}
        if "capture_end_pre" in vars(graph_class):  # Newer releases end a failed capture with this half alone.
            hooks["capture_end_pre"] = closing(graph_class.capture_end_pre)
        for name, hook in hooks.items():
            patch(graph_class, name, hook, self._hooks)

    def stop_following(self) -> None:
        """Take the hooks out, and forget what they saw."""
        with self._lock:
            self._hooks.close()
            self._followed.clear()
            self._open.clear()
            self.ended_ns, self.groups = 0, frozenset()

    @contextlib.contextmanager
    def held_off(self) -> Iterator[bool]:
        """Keep any from beginning. Yield whether none is under way."""
        with self._lock:
            yield not self._open


captures = Captures()


@contextlib.contextmanager
def from_this_thread() -> Iterator[bool]:
    """Yield whether events may be queried now.

    A query makes a context on the thread's device, which is GPU 0 unless set. It ends another thread's capture if this
    thread's capture mode is the default, and in any mode if the event was recorded in that capture.
    """
    with captures.held_off() as is_quiet:
        device = _device_with_a_context() if is_quiet else None
        if device is None:
            yield False
            return
        with _relaxed_capture_mode(), torch.cuda.device(device):
            yield True


def _device_with_a_context() -> int | None:
    if not torch.cuda.is_initialized():
        return None
    bindings: Any = torch._C
    return next((index for index in range(torch.cuda.device_count()) if bindings._cuda_hasPrimaryContext(index)), None)


@contextlib.contextmanager
def _relaxed_capture_mode() -> Iterator[None]:
    """For captures that native code begins, which ``Captures`` does not see."""
    driver, mode = loaded_driver(), ctypes.c_int(_RELAXED_CAPTURE_MODE)
    has_changed = driver is not None and driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == 0
    try:
        yield
    finally:
        if driver is not None and has_changed:
            driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def loaded_driver() -> ctypes.CDLL | None:
    """Return CUDA's driver library if this process has loaded it."""
    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
