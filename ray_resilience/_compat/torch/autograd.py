"""A passive sign that a thread has run a forward pass for training."""

import torch


def operations_recorded() -> int:
    """Counts the nodes that autograd has made on this thread."""
    return torch.autograd._get_sequence_nr()
