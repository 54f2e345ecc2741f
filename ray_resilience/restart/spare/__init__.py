"""Runs in a spare: a Ray worker process that has been started ahead, and has had no task yet."""
