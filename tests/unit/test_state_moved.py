"""Pickles that name modules which have moved. The fixture was written by the release 3458019."""

import pickle
import sys
import types
from pathlib import Path

import pytest
import torch

import ray_resilience
from ray_resilience.dataloader.parent.context import SafeContext
from ray_resilience.dataloader.parent.fallback import SafeIfPossible
from tests.unit.state_files import restore, save

STORED = Path(__file__).parents[1] / "fixtures" / "format-1-loaders"


def check_loaders(data):
    assert type(data.own) is ray_resilience.DataLoader and data.own.multiprocessing_context.preload == ("json",)
    assert type(data.protected.multiprocessing_context) is SafeContext
    assert type(data.trainers.multiprocessing_context) is SafeIfPossible


def test_loaders_and_public_names_inside_a_stored_object_come_back():
    state = {"data": None}
    assert restore(STORED, state).warnings == []
    check_loaders(state["data"])
    public = [ray_resilience.Checkpointer, ray_resilience.placement_group, ray_resilience.protect_loader]
    assert state["data"].names == public


def test_a_users_own_torch_save_opens():
    data, marked, generators = torch.load(STORED / "own.pt", weights_only=False)
    check_loaders(data)
    assert marked == ray_resilience.PerRank(1) and type(generators) is ray_resilience.RngState


@pytest.mark.parametrize("name", ["PerRank", "RngState"])
def test_the_first_releases_path_opens_with_plain_pickle(name):
    assert pickle.loads(f"cray_resilience.checkpoint.state.entries\n{name}\n.".encode()) is getattr(
        ray_resilience, name
    )


def test_a_stored_function_loads_without_a_submodule_that_it_only_seemed_to_use(tmp_path, monkeypatch):
    def step(model):
        return ray_resilience.PerRank(model.train())

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ray_resilience.train", types.ModuleType("ray_resilience.train"))
        save(tmp_path, {"step": step})
    assert b"ray_resilience.train" in (tmp_path / "structure-0.pkl").read_bytes()
    state = {"step": None}
    restore(tmp_path, state)
    assert state["step"](torch.nn.ReLU().eval()).value.training
