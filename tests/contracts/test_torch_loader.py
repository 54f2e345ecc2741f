import inspect

import pytest
from torch.utils.data._utils import collate, worker
from torchdata.stateful_dataloader import worker as stateful_worker

from ray_resilience._compat.torch import loader as torch_loader


@pytest.mark.parametrize("module", [worker, stateful_worker])
def test_the_places_of_a_workers_arguments(module):
    names = list(inspect.signature(module._worker_loop).parameters)
    if torch_loader.takes_a_holder(module._worker_loop):
        assert "dataset = dataset_holder.pop()" in inspect.getsource(module._worker_loop)
        names[names.index("dataset_holder")] = "dataset"
    assert {name: names.index(name) for name in torch_loader.WORKER_ARGUMENTS} == torch_loader.WORKER_ARGUMENTS
    assert "signal_handling._set_worker_signal_handlers()" in inspect.getsource(module._worker_loop)


def test_default_collate_allocates_where_we_take_over():
    assert "_new_shared(" in inspect.getsource(collate.collate_tensor_fn)
