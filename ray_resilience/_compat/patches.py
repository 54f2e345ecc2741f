"""Changes to another library's names that can be taken back."""

import contextlib
from typing import Any

_ABSENT = object()


def patch(owner: Any, name: str, value: Any, undo: contextlib.ExitStack) -> None:
    """Set an attribute. ``undo`` restores it, unless somebody else has replaced it in turn."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)

    @undo.callback
    def restore() -> None:
        if vars(owner).get(name) is not value:
            return
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
