"""The run's storage: any ``pyarrow.fs`` file system, with retries and a deadline on every operation."""

from ray_resilience.storage.store import CHUNK_BYTES, Store

__all__ = ["CHUNK_BYTES", "Store"]
