"""The logic for GPUs, against stand-ins for CUDA's calls. tests/gpu/test_cuda_state.py has the real ones."""

import pickle
import types

import pytest
import torch

from ray_resilience.checkpoint.worker.state import pinning, structure, tensors
from ray_resilience.checkpoint.worker.state.entries import entries_of
from ray_resilience.checkpoint.worker.state.snapshot import Buffers
from tests.unit.state_files import restore, save
from tests.unit.state_samples import Packed, Plain, Tagged, Wrapped, describe

GPU, LARGE = torch.device("cuda", 0), torch.Size([1 << 20])


@pytest.fixture
def cuda(monkeypatch):
    """As in CUDA, a failed call leaves its error, and the next kernel launch raises and clears it."""
    runtime = types.SimpleNamespace(room=1, last_error=0, is_broken=False, calls=0, pinned=set())

    def register(address, size, flags):
        runtime.calls += 1
        if len(runtime.pinned) < runtime.room:
            runtime.pinned.add(address)
            return 0
        runtime.last_error = 2
        return 2

    def launch(device):
        error, runtime.last_error = runtime.last_error, 0
        if error or runtime.is_broken:
            raise RuntimeError("CUDA error")

    runtime.cudaHostRegister = register
    runtime.cudaHostUnregister = lambda address: runtime.pinned.remove(address) or 0
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(pinning, "_launch_a_kernel", launch)
    return runtime


def test_a_refusal_to_pin_warns_once_and_leaves_no_error_for_the_next_kernel(cuda, logged):
    allocator = pinning.HostAllocator()
    buffers = [allocator.allocate(LARGE, torch.float32, GPU).fill_(index) for index in range(4)]
    assert [buffer[-1].item() for buffer in buffers] == [0, 1, 2, 3]
    assert (cuda.pinned, cuda.calls, cuda.last_error) == ({buffers[0].data_ptr()}, 2, 0)
    assert len(logged) == 1 and "cudaHostRegister returned CUDA error 2" in logged[0]
    del buffers
    assert not cuda.pinned


def test_a_broken_context_is_not_taken_for_a_lack_of_memory(cuda, logged):
    cuda.room, cuda.is_broken = 0, True
    with pytest.raises(RuntimeError, match="CUDA error"):
        pinning.HostAllocator().allocate(LARGE, torch.float32, GPU)
    assert not logged


@pytest.mark.skipif(torch.cuda.is_available(), reason="relies on torch's pinned allocator failing without a GPU")
def test_a_small_buffer_goes_on_unpinned_too(cuda, logged):
    assert pinning.HostAllocator().allocate(torch.Size([3]), torch.int8, GPU).shape == (3,)
    assert "could not be pinned" in logged[0]


def test_gpus_are_counted_from_the_workers_own(tmp_path, monkeypatch):
    def work_on(index):
        monkeypatch.setattr(torch.cuda, "current_device", lambda: index)

    for name, answer in (("is_available", True), ("is_initialized", True), ("device_count", 4)):
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    work_on(0)
    save(tmp_path, {"devices": [torch.device("cuda", 0), torch.device("cuda", 1), torch.device("cuda")]})
    for own, wanted in ((2, [2, 3, None]), (3, [3, 3, None])):
        work_on(own)
        state = {"devices": None}
        restore(tmp_path, state, rank=own, resized=True)
        assert [device.index for device in state["devices"]] == wanted
        assert tensors.device_for({"device": "cuda"}).index == own


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tensor: Plain(tensor=tensor),
        lambda tensor: tensor.as_subclass(Tagged),
        lambda tensor: torch.quantize_per_tensor(tensor, 0.1, 0, torch.qint32),
        torch.Tensor.to_sparse,
        Packed,
        Wrapped,
    ],
)
def test_no_tensor_is_left_in_a_pickle_to_take_its_device_along(wrap):
    buffers, state = Buffers(), {"it": wrap(torch.rand(10_000) + 1)}
    first, second = (buffers.snapshot(entries_of(state)) for _ in range(2))
    assert len(first.structures["it"]) < 2000 and first.structures == second.structures
    assert sum(piece.data.nbytes for piece in first.pieces.values()) >= 40_000
    assert all(piece.data is second.pieces[key].data for key, piece in first.pieces.items())


def test_a_tensor_that_the_first_release_pickled_on_another_gpu_opens(monkeypatch):
    value = Plain(dense=torch.ones(2), sparse=torch.eye(2).to_sparse())
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:99")
        stored = pickle.dumps(value)
    with pytest.raises(RuntimeError, match="CUDA"):
        pickle.loads(stored)
    assert describe(structure.load_tree(stored, "it", None)) == describe(value)
