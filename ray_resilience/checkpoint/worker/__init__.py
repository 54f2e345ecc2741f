"""Runs in each worker: copies the state, writes it to the node's disk, and loads it back.

``session`` talks to the controller, and ``state/`` turns live objects into files and back. Imports ``format/``,
``node/`` and ``protocol``, and never ``controller/``.
"""
