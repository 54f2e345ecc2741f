import torch

from ray_resilience.checkpoint.worker.state.entries import entries_of
from ray_resilience.checkpoint.worker.state.snapshot import Buffers


def test_the_copy_follows_queued_work_and_precedes_later_changes():
    state = {
        "large": torch.zeros(3, 10_000_001, device="cuda", dtype=torch.bfloat16),
        "small": torch.zeros(3, device="cuda"),
    }
    buffers, other_stream, addresses = Buffers(), torch.cuda.Stream(), set()
    for value in (1, 2, 3):
        torch.cuda._sleep(200_000_000)
        for tensor in state.values():
            tensor.fill_(value)
        snapshot = buffers.snapshot(entries_of(state))
        with torch.cuda.stream(other_stream):
            for tensor in state.values():
                tensor.fill_(-1)
        torch.cuda.synchronize()
        for piece in snapshot.pieces.values():
            assert piece.data.is_pinned() and bool((piece.data == value).all())
            addresses.add(piece.data.data_ptr())
    assert len(addresses) == 2


def test_a_buffer_that_no_longer_fits_is_unpinned_and_replaced():
    buffers = Buffers()
    for size in (1 << 20, 1 << 21) * 3:
        tensor = torch.rand(size, device="cuda")
        assert torch.equal(buffers.snapshot(entries_of({"tensor": tensor})).pieces["tensor"].data, tensor.cpu())
