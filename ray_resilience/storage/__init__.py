"""The run's storage: any ``pyarrow.fs`` file system, with retries and a deadline on every operation.

Every process uses it. ``store`` is the interface, and ``backends`` holds what differs between the kinds of store.
It imports only ``errors``, ``log`` and ``threads``, and neither Ray nor torch.
"""

from ray_resilience.storage.store import Store

__all__ = ["Store"]
