"""Keeps workers on the GPUs that they may use, on a cluster that is already running.

``choice`` parses ``allowed_gpus`` and ``devices`` applies it to a node. Both are pure, and run in any process.
``node/`` reads a machine's GPUs, and ``placement/`` makes the placement group. It imports no other feature.
"""
