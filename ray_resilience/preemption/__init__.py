"""Tells all ranks of a drain at the same call."""
