"""Saves and restores PyTorch state. ``entries`` and ``snapshot`` import without Ray."""
