"""Runs in each worker."""
