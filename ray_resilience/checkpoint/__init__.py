"""Local-first checkpoints. ``docs/architecture.md`` follows one save through them.

``worker/`` writes and loads, ``controller/`` decides, ``node/`` acts on one disk, and ``format/`` is what is stored.
``protocol`` has the messages between them. Imports the infrastructure, and no other feature.
"""
