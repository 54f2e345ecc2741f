"""Runs in the process that iterates over the loader."""
