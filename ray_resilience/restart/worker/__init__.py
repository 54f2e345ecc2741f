"""Runs in a training worker."""
