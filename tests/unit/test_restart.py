"""The controller's decisions for a quick restart."""

import random
from types import SimpleNamespace

import numpy
import pytest
import torch

from ray_resilience import ResilientTorchConfig, randomness
from ray_resilience._compat.ray.polls import Poll
from ray_resilience.errors import ConfigError
from ray_resilience.restart import protocol, seeding
from ray_resilience.restart.controller import notice, policy
from ray_resilience.restart.protocol import Imports

GPU = {"GPU": 1}


def test_each_node_of_the_run_gets_a_spare_per_worker_that_it_could_take():
    free = {"full": {}, "half": {"GPU": 6}, "idle": {"GPU": 8}, "small": {"GPU": 1}, "cpu": {"CPU": 64}}
    spares = policy.spares_by_node({"full": 4, "half": 2, "lost": 4}, free, GPU, warm=())
    assert spares == {"full": 4, "half": 4, "idle": 4, "small": 1}


def test_a_small_run_warms_few_of_a_large_clusters_nodes_and_keeps_to_them():
    free = {f"idle{number}": {"GPU": 8} for number in range(100)} | {"own": {}}
    assert policy.spares_by_node({"own": 1}, free, GPU, warm={"idle77"}) == {"own": 1, "idle77": 1, "idle0": 1}


def test_fractions_add_up():
    assert policy.fitting({"GPU": 0.3, "CPU": 9}, {"GPU": 0.1, "CPU": 1, "memory": 0}) == 3


def test_a_warm_workers_imports_do_not_erase_what_the_cold_one_saw():
    cold = Imports(("a", "b"), frozenset({"script"}), {1: {"X": "1"}})
    warm = Imports(("b", "a", "c"), frozenset({"other"}), {1: {"Y": "2"}, 2: {"Z": None}})
    both = policy.extended(cold, warm)
    assert (both.modules, both.own) == (("a", "b", "c"), {"script", "other"})
    assert both.variables == {1: {"X": "1"}, 2: {"Y": "2", "Z": None}}


@pytest.mark.parametrize(
    ("name", "seed"), [("random", random.seed), ("numpy.random", numpy.random.seed), ("torch", torch.manual_seed)]
)
def test_a_seed_is_told_from_draws(name, seed):
    with randomness.undisturbed():
        watch, before = seeding.Seeding(), seeding.positions()
        assert [random.random() for _ in range(2000)] and numpy.random.rand(2000).any() and torch.rand(2000).any()
        assert not watch.seeded() and not before.items() & seeding.positions().items()
        seed(987654321)
        assert watch.seeded() == {name}


@pytest.fixture
def ranks(monkeypatch):
    ranks = SimpleNamespace(now=100.0, dead=set(), is_saving=False)
    monkeypatch.setattr(notice, "time", SimpleNamespace(monotonic=lambda: ranks.now))
    monkeypatch.setattr(notice.ray_polls, "dead_ranks", lambda _: set(ranks.dead))

    def start(would_retry):
        server = SimpleNamespace(workers=range(3), handlers={})
        when = notice.Notice(server, would_retry, lambda _: ranks.is_saving).when_to_poll
        return when, server.handlers[protocol.ENDING]

    ranks.start = start
    return ranks


def test_a_death_is_polled_for_at_once_and_only_once(ranks):
    when, _ = ranks.start(would_retry=True)
    assert when() is Poll.AS_USUAL
    ranks.dead = {1}
    assert [when(), when()] == [Poll.NOW, Poll.AS_USUAL]


@pytest.mark.parametrize("is_finished", [True, False])
def test_the_others_may_finish_a_save_but_not_for_ever(ranks, is_finished):
    when, _ = ranks.start(would_retry=True)
    ranks.dead, ranks.is_saving = {1}, True
    assert when() is Poll.NOT_YET
    ranks.now += 5
    assert when() is Poll.NOT_YET
    ranks.now, ranks.is_saving = ranks.now + 6 * (not is_finished), not is_finished
    assert when() is Poll.NOW


def test_ranks_that_raise_together_are_heard_together(ranks):
    when, end = ranks.start(would_retry=True)
    end(0, True)
    assert when() is Poll.AS_USUAL
    ranks.now += 0.15
    assert when() is Poll.NOW


def test_without_a_retry_the_poll_is_early_only_once_all_have_ended(ranks):
    when, end = ranks.start(would_retry=False)
    ranks.dead = {1}
    end(0, True)
    ranks.now += 0.15
    assert when() is Poll.AS_USUAL
    end(2, False)
    assert when() is Poll.NOW


def test_warm_restart_takes_no_text():
    with pytest.raises(ConfigError, match="warm_restart must be True or False, not 'false'"):
        ResilientTorchConfig(warm_restart="false")
