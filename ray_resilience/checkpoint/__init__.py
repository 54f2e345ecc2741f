"""Local-first checkpoints.

``node/`` acts on one node's disk, ``control/`` decides in the controller, and ``session`` joins the two on a worker.
"""
