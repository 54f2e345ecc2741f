"""Special tensors, refused pinning and FSDP1 on real GPUs. Needs torch alone."""

import pytest
import torch

from ray_resilience.checkpoint.worker.state import pinning
from ray_resilience.checkpoint.worker.state.entries import entries_of
from ray_resilience.checkpoint.worker.state.snapshot import Buffers
from tests.unit import state_ranks
from tests.unit.state_files import restore, save, write
from tests.unit.state_samples import Packed, Plain, Tagged, Wrapped, describe

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")


def special_state():
    def values():
        return torch.arange(float(1 << 12), device="cuda")

    return {
        "object": Plain(tensor=values()),
        "packed": Packed(values()),
        "sparse": values().to_sparse(),
        "subclass": values().as_subclass(Tagged),
        "wrapper": Wrapped(values()),
    }


def devices_in(state):
    tensors = [state["object"].tensor, state["packed"].content, state["wrapper"].inner]
    return {tensor.device for tensor in (*tensors, state["sparse"], state["subclass"], state["wrapper"])}


def test_a_save_makes_no_second_copy_on_the_gpu(tmp_path):
    state = special_state()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    save(tmp_path, state)
    assert torch.cuda.max_memory_allocated() == before
    restored = dict.fromkeys(state)
    restore(tmp_path, restored)
    assert describe(restored) == describe(state) and devices_in(restored) == devices_in(state)


@needs_two_gpus
def test_special_tensors_come_back_on_each_ranks_own_gpu(tmp_path):
    with torch.cuda.device(0):
        state = special_state()
        save(tmp_path, state)
    with torch.cuda.device(1):
        restored = dict.fromkeys(state)
        restore(tmp_path, restored, rank=1, resized=True)
    assert describe(restored) == describe(state) and devices_in(restored) == {torch.device("cuda", 1)}


def test_a_failed_host_register_spoils_neither_the_save_nor_the_next_kernel(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(pinning, "warn_once", warnings.append)
    monkeypatch.setattr(pinning, "_PORTABLE", 1 << 30)  # CUDA itself refuses this flag, and keeps the error.
    state = {name: torch.rand(1 << 20, device="cuda") for name in "ab"}
    snapshot = Buffers().snapshot(entries_of(state))
    assert (torch.ones(2, device="cuda") + 1).tolist() == [2, 2]
    assert len(warnings) == 1 and not any(piece.data.is_pinned() for piece in snapshot.pieces.values())
    write(tmp_path, [snapshot])
    restored = dict.fromkeys(state)
    restore(tmp_path, restored)
    assert all(torch.equal(restored[name], state[name]) for name in state)


@needs_two_gpus
def test_fsdp1_and_held_fsdp2_go_on_bit_for_bit(tmp_path):
    state_ranks.run(tmp_path, {"first_job": 2}, device="cuda")
    model = state_ranks.network(3).cuda()
    restore(tmp_path / "as_ray_builds_it", {"model": model}, resized=True)
    wanted = torch.load(tmp_path / "results-0.pt")["as_ray_builds_it"]
    torch.testing.assert_close(torch.tensor(state_ranks.result(model, "cuda")), torch.tensor(wanted))
