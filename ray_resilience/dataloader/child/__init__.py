"""Runs in the fork server and in the loader workers that it forks.

Every worker inherits what this imports: torch, ``ipc`` and ``_compat``, but never Ray or ``parent``.
"""
