"""Where pickles of earlier releases look for these."""

from ray_resilience.dataloader.parent.protect import DataLoader, protect_loader

__all__ = ["DataLoader", "protect_loader"]
