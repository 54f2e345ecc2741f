"""Runs in the process that iterates over the loader. Start at ``protect``. It may import ``ipc`` and ``child``."""
