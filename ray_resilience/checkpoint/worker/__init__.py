"""Runs in each worker: copies the state, writes it to the node's disk, and loads it back."""
