"""Saves and restores PyTorch state, on the workers. All but ``collective`` imports without Ray.

- A save: ``entries`` sorts the state, ``snapshot`` copies what ``encoder`` and ``pickler`` make of it, and in the
  background ``writer`` stores that, with ``plain_values`` for torch's own loader.
- A restore: ``loader`` matches the entries, ``targets`` and ``memory`` their tensors, and ``links`` their objects.
- ``structure`` is the stored form that they share.
"""
