"""Where pickles of the first release look for these classes."""

from ray_resilience.checkpoint.worker.state.entries import PerRank, RngState

__all__ = ["PerRank", "RngState"]
