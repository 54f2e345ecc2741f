"""tests/unit/test_state.py shows that torch opens our files. This pins the remaining assumptions."""

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.tensor import DTensor

from ray_resilience._compat import torch_checkpoint


def test_the_format_version_and_shard_description():
    assert filesystem.CURRENT_DCP_VERSION == "1.0.0"
    assert callable(DTensor.__create_chunk_list__)


def test_a_compiled_module_is_unwrapped():
    module = torch.nn.Linear(1, 1)
    assert torch_checkpoint.unwrapped(torch.compile(module, backend="eager")) is module
