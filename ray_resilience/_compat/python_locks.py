"""multiprocessing's locks, as older Pythons have them."""

from multiprocessing.synchronize import SemLock
from typing import Any


def is_only_for_forks(value: Any) -> bool:
    """Such a lock has no name to open it by. Python 3.10 pickles it all the same, and the receiver crashes."""
    return isinstance(value, SemLock) and value._semlock.name is None  # type: ignore[attr-defined]
