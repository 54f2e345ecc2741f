"""Runs in the controller: decides what becomes of each save, and has the nodes and the store carry that out.

Start with ``lifecycle.py``, which decides. ``attempt.py`` finalizes and prunes, ``uploader.py`` uploads, ``index.py``
publishes and deletes in the store, and ``recovery.py`` restores. It may import the rest of ``checkpoint/``.
"""
