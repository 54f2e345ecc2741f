"""Where pickles of earlier releases look for this."""

from ray_resilience.dataloader.parent.context import SafeContext

__all__ = ["SafeContext"]
