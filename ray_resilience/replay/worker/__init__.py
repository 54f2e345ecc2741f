"""Runs in each worker, on the training thread."""
