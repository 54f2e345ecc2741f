"""Remembers what this process has asked of its stores, because a call that was given up can still take effect."""

import contextlib
import threading
from collections.abc import Iterator

Key = tuple[str, str]
"""A file system's type and a path in it."""

newest: dict[Key, bytes | None] = {}
"""What each file that gets overwritten should hold now. None means that it has been deleted."""

_deleting: list[Key] = []
_changed = threading.Condition()


@contextlib.contextmanager
def deleting(key: Key) -> Iterator[None]:
    with _changed:
        _deleting.append(key)
    try:
        yield
    finally:
        with _changed:
            _deleting.remove(key)
            _changed.notify_all()


def deletions_end(folder: Key, within_s: float) -> bool:
    """Wait until no try at deleting the folder, or anything in it, is left."""

    def have_ended() -> bool:
        return not any(kind == folder[0] and f"{path}/".startswith(f"{folder[1]}/") for kind, path in _deleting)

    with _changed:
        return _changed.wait_for(have_ended, within_s)
