"""Where any code notes an event, in a worker or in the controller."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

Event = dict[str, Any]

_sink: Callable[[Event], None] | None = None


def send_to(sink: Callable[[Event], None] | None) -> None:
    """Choose where this process's events go: to the writer in the controller, and to the controller from a worker."""
    global _sink
    _sink = sink


def note(kind: str, **details: Any) -> None:
    with contextlib.suppress(Exception):
        if _sink is not None:
            _sink({"kind": kind, **details})


@contextlib.contextmanager
def timed(kind: str, **details: Any) -> Iterator[Event]:
    """Note the block's duration if it succeeds. The block may add details."""
    started = time.monotonic()
    yield details
    note(kind, seconds=round(time.monotonic() - started, 4), **details)
