"""Where pickles of earlier releases look for this."""

from ray_resilience.dataloader.parent.fallback import SafeIfPossible

__all__ = ["SafeIfPossible"]
