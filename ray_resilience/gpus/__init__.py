"""Keeps workers on the GPUs that they may use, on a cluster that is already running."""
