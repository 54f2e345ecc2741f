"""Wires the features into Ray Train, and orders the calls into them.

``driver`` runs in ``fit()``, ``controller/`` in Ray Train's controller, and ``worker`` in each worker. Imports the
features and what lies below them, and never ``config``.
"""
