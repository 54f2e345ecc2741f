"""A loader that is saved anywhere and loaded into a new one goes on with the same batches and the same draws."""

import json
import random

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

import ray_resilience
from ray_resilience import randomness
from ray_resilience.checkpoint.worker.state.entries import entries_of
from ray_resilience.dataloader.parent.resumable import position_of
from ray_resilience.errors import CheckpointError

PASSES = 3


class Noisy(Dataset):
    def __init__(self):
        self.transforms = [{"generator": numpy.random.default_rng(5)}]
        self.loaded = 0

    def __len__(self):
        return 11

    def __getitem__(self, number):
        self.loaded += 1
        return torch.tensor([number, random.random(), torch.rand(1).item(), self.transforms[0]["generator"].random()])


class Stream(IterableDataset):
    def __init__(self, count=7):
        self.count = count

    def __iter__(self):
        return (torch.tensor([number, random.random()]) for number in random.sample(range(self.count), self.count))


class StatefulStream(IterableDataset):
    next_row = 0

    def __iter__(self):
        while self.next_row < 7:
            self.next_row += 1
            yield torch.tensor([self.next_row, random.random()])
        self.next_row = 0

    def state_dict(self):
        return {"next_row": self.next_row}

    def load_state_dict(self, state):
        self.next_row = state["next_row"]


KINDS = {
    "shuffled": lambda: {"dataset": Noisy(), "shuffle": True},
    "own generator": lambda: {"dataset": Noisy(), "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "weighted": lambda: {"dataset": Noisy(), "sampler": WeightedRandomSampler(range(1, 12), 9), "drop_last": True},
    "stream": lambda: {"dataset": Stream()},
    "stateful stream": lambda: {"dataset": StatefulStream()},
}
WORKERS = {
    "none": {},
    "two": {"num_workers": 2, "multiprocessing_context": "fork"},
    "persistent": {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
}


def new_loader(kind, workers, seed=0):
    random.seed(seed)
    torch.manual_seed(seed)
    return DataLoader(batch_size=2, **KINDS[kind](), **WORKERS[workers])


def train(loader, first_pass=0, save=lambda epoch, steps: None):
    """Each step draws, as dropout does."""
    steps = []
    for epoch in range(first_pass, PASSES):
        for batch in loader:
            steps.append((batch.tolist(), torch.rand(1).item(), random.random()))
            save(epoch, len(steps))
        save(epoch + 1, len(steps))
    return steps


@pytest.mark.filterwarnings("ignore:.*(fork|set_vital|pin_memory)")
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_from_any_save_is_the_same_run(kind, workers):
    loader, saves = new_loader(kind, workers), []
    position = position_of(loader)
    position.will_be_saved()
    whole = train(loader, save=lambda *at: saves.append((*at, position.state_dict(), randomness.of_globals())))
    if kind != "stateful stream":
        assert whole == train(new_loader(kind, workers)), "torch's own loader gives other batches"

    some = random.Random(0).sample(saves, 4) + [each for each in saves if each[2]["ended"]][:1]
    for epoch, steps, state, generators in saves if workers == "none" else some:
        loader = new_loader(kind, workers, seed=99)
        position_of(loader).will_be_saved()
        position_of(loader).load_state_dict(state if "torchdata" in state else json.loads(json.dumps(state)))
        randomness.set_globals(generators)
        assert train(loader, epoch) == whole[steps:], (epoch, steps)


def saved_after(batches, loader):
    position, iterator = position_of(loader), iter(loader)
    for _ in range(batches):
        next(iterator)
    return position.state_dict()


def test_rows_that_were_trained_are_not_loaded_again():
    state, loader = saved_after(4, new_loader("shuffled", "none")), new_loader("shuffled", "none")
    position_of(loader).load_state_dict(state)
    assert sum(map(len, loader)) == loader.dataset.loaded == 3


def test_a_stream_that_has_become_too_short_is_refused():
    state, loader = saved_after(3, new_loader("stream", "none")), DataLoader(Stream(3), batch_size=2)
    position_of(loader).load_state_dict(state)
    with pytest.raises(CheckpointError, match="after 3 batches of a pass, but the loader now ends after 2"):
        iter(loader)


def test_another_batch_size_begins_a_new_pass_and_says_so(monkeypatch):
    warnings = []
    monkeypatch.setattr("ray_resilience.dataloader.parent.position.warn_once", warnings.append)
    state, loader = saved_after(3, new_loader("shuffled", "none")), DataLoader(Noisy(), batch_size=3)
    position_of(loader).load_state_dict(state)
    assert sum(map(len, loader)) == 11
    assert "set batch_size=2" in warnings[0]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", WORKERS)
def test_a_pass_that_zip_has_left_at_its_last_batch_is_over_unless_an_exception_ended_it(workers):
    loader = new_loader("shuffled", workers)
    position = position_of(loader)
    for _ in zip(range(len(loader)), loader, strict=False):
        assert not position.state_dict()["ended"]
    assert position.state_dict()["ended"]
    try:
        raise KeyError
    except KeyError:
        assert not position.state_dict()["ended"]


def test_a_subclass_keeps_its_own_state_dict():
    class Counting(ray_resilience.DataLoader):
        def state_dict(self):
            return {"mine": 1}

        def load_state_dict(self, state):
            pass

    [entry] = entries_of({"loader": Counting(Noisy())})
    assert entry.get() == {"mine": 1}
