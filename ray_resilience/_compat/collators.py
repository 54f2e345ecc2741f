"""The seeded collators of transformers. Loader workers import this, so it must not import that."""

import os
from typing import Any


def keep_generator_of(holder: Any) -> None:
    """Such a collator seeds its generator anew unless it has made it in this process."""
    if "_generator_pid" in getattr(holder, "__dict__", ()):
        holder._generator_pid = os.getpid()
