"""Saves and restores PyTorch state, on the workers. It imports without Ray.

A save goes through ``entries``, ``encoder``, ``snapshot`` and ``writer``; a restore through ``entries``, ``loader`` and
``targets``. ``structure`` is the stored form that they share.
"""
