"""A restore keeps together what belongs together, and a trial load leaves the run alone."""

import collections
import copy
import gc
import pickle
import random
import threading
import weakref

import numpy
import pytest
import torch

from ray_resilience.checkpoint.worker.state.entries import entries_of
from ray_resilience.checkpoint.worker.state.snapshot import Buffers
from ray_resilience.errors import CheckpointError
from tests.unit.state_files import restore, save, write
from tests.unit.state_samples import Plain, Record, describe, linear, step


def trainer(seed, width=2, best="copy", groups=1, swapped=False):
    model = linear(seed, width)
    result = Plain(best={"copy": linear(seed + 5, width), "model": model, "none": None}[best], model=model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    if groups > 1:
        optimizer.add_param_group({"params": result.best.parameters()})
    # The scheduler comes first, so that it is matched before what it depends on.
    result.scheduler, result.optimizer = torch.optim.lr_scheduler.StepLR(optimizer, 1), optimizer
    if swapped:
        result.best, result.model = result.model, result.best
    return result


def train(run):
    step(run.model, run.optimizer)
    run.scheduler.step()
    return describe([run.best, run.model, run.optimizer])


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        ({"width": 3}, {}),
        ({}, {"best": "model"}),
        ({"best": "model"}, {}),
        ({"groups": 2}, {}),
        ({}, {"swapped": True}),
    ],
    ids=str,
)
def test_a_held_optimizer_and_its_scheduler_follow_the_model(tmp_path, saved, fresh):
    first, state = trainer(1, **saved), {"run": trainer(0, **fresh)}
    train(first)
    save(tmp_path, {"run": first})
    (warning,) = restore(tmp_path, state).warnings
    assert "replaced by a copy" in warning and "run.optimizer" in warning
    assert [train(state["run"]) for _ in range(2)] == [train(first) for _ in range(2)]


@pytest.mark.parametrize(("saved", "fresh"), [("copy", "none"), ("none", "model"), ("model", "model")])
def test_a_best_model_that_comes_or_goes_leaves_the_rest_in_place(tmp_path, saved, fresh):
    first, run = trainer(1, best=saved), trainer(0, best=fresh)
    model, optimizer = run.model, run.optimizer
    save(tmp_path, {"run": first})
    assert restore(tmp_path, {"run": run}).warnings == []
    assert run.model is model and run.optimizer is optimizer and train(run) == train(first)


@pytest.mark.parametrize("outside", ["optimizer", "scheduler"])
@pytest.mark.parametrize(
    ("saved", "fresh"), [({"width": 3}, {}), ({}, {"best": "model"}), ({"best": "model"}, {})], ids=str
)
def test_an_entry_that_would_work_on_a_replaced_object_is_refused_untouched(tmp_path, outside, saved, fresh):
    def state(run):
        return (
            {"run": run, "scheduler": vars(run).pop("scheduler"), "optimizer": run.optimizer}
            if (outside == "optimizer")
            else {"run": run, "scheduler": vars(run).pop("scheduler")}
        )

    save(tmp_path, state(trainer(1, **saved)))
    run = trainer(0, **fresh)
    with pytest.raises(CheckpointError, match=f"{outside} works on run"):
        restore(tmp_path, state(run))
    assert describe(run.model) == describe(linear(0))


@pytest.mark.parametrize("wrap", [lambda weight: weight, lambda weight: [weight], lambda weight: Plain(weight=weight)])
@pytest.mark.parametrize(
    "make", [torch.nn.Parameter, torch.Tensor.requires_grad_, torch.clone, lambda t: torch.nn.Parameter(t.to_sparse())]
)
def test_a_trained_tensor_of_another_shape_is_refused(tmp_path, wrap, make):
    def state(size):
        weight = make(torch.ones(size))
        return {"weight": wrap(weight), "optimizer": torch.optim.SGD([weight])}

    save(tmp_path, state(3))
    with pytest.raises(CheckpointError, match="Restore into the model that was saved"):
        restore(tmp_path, state(2))


def test_a_held_optimizer_follows_a_replaced_tensor_or_is_refused(tmp_path):
    def run(size):
        weight = torch.nn.Parameter(torch.ones(size))
        return Record(weight, torch.optim.SGD([weight]))

    save(tmp_path, {"run": run(3)})
    state = {"run": run(2)}
    restore(tmp_path, state)
    assert state["run"].second.param_groups[0]["params"][0] is state["run"].first

    first, fresh = run(2), run(2)
    first.second.add_param_group({"params": [torch.ones(1)]})
    save(tmp_path, {"weight": first.first, "run": Plain(optimizer=first.second)})
    with pytest.raises(CheckpointError, match="its copy would train nothing in state"):
        restore(tmp_path, {"weight": fresh.first, "run": Plain(optimizer=fresh.second)})


def test_a_held_module_gets_back_what_its_state_dict_lacks(tmp_path):
    def module(seed):
        result = torch.nn.Sequential(linear(seed), torch.nn.LSTM(2, 2))
        part = result[0]
        part.bias.requires_grad_(not seed)
        part.weight.requires_grad_(bool(seed))
        part.register_buffer("seen", torch.full((1 + seed,), seed), persistent=False)
        part._steps, part.mean, part.array = seed, torch.ones(2) * seed, numpy.arange(2) * seed
        part.stats, part.queue = Plain(count=seed), collections.deque([torch.ones(1)] * seed)
        result.order, result.handle = [part, part.weight], part.register_forward_hook(print)
        return result

    first, fresh = module(1), module(0)
    part, mean, handle = fresh[0], fresh[0].mean, fresh.handle
    save(tmp_path, {"run": Plain(module=first)})
    state = {"run": Plain(module=fresh)}
    restore(tmp_path, state)
    assert state["run"].module is fresh and fresh.handle is handle and part.mean is mean
    assert fresh.order[0] is part and fresh.order[1] is part.weight
    assert (part.weight.requires_grad, part.bias.requires_grad) == (True, False)
    for name in ("seen", "_steps", "mean", "array", "stats", "queue"):
        assert describe(getattr(part, name)) == describe(getattr(first[0], name))
    assert describe(fresh) == describe(first)
    assert torch.equal(fresh[1](torch.ones(1, 2))[0], first[1](torch.ones(1, 2))[0])

    state = {"run": None}
    restore(tmp_path, state)
    assert describe(state["run"].module) == describe(first) and state["run"].module[0].mean.tolist() == [1, 1]


def test_a_held_module_that_does_not_pickle_gets_back_its_data(tmp_path):
    first, fresh = linear(1), linear(0)
    first.lock, first.mean = threading.Lock(), torch.ones(2)
    save(tmp_path, {"run": Plain(module=first)})
    assert restore(tmp_path, {"run": Plain(module=fresh)}).warnings == [] and fresh.mean.tolist() == [1, 1]


class Uses:
    def __init__(self, model, use):
        self.model, self.use = model, use

    def __setstate__(self, state):
        vars(self).update(state)
        self.result = self.use(self.model)


@pytest.mark.parametrize("use", [len, lambda model: model[-1], lambda model: model.training, torch.nn.Sequential])
def test_a_value_may_use_another_entry_as_it_loads(tmp_path, use):
    model = torch.nn.Sequential(linear(1))
    save(tmp_path, {"model": model, "it": Uses(model, use)})
    state = {"model": model, "it": None}
    restore(tmp_path, state)
    assert state["it"].model is model


GENERATORS = {
    "python": (random.getstate, random.setstate, random.random),
    "numpy": (numpy.random.get_state, numpy.random.set_state, numpy.random.random),
    "torch": (torch.get_rng_state, torch.set_rng_state, lambda: torch.rand(1).item()),
}


class SetsAGenerator:
    def __init__(self, name):
        self.name = name

    def __getstate__(self):
        return self.name, GENERATORS[self.name][0]()

    def __setstate__(self, state):
        GENERATORS[state[0]][1](state[1])


@pytest.mark.parametrize("name", GENERATORS)
def test_the_write_does_not_rewind_a_generator(tmp_path, name):
    buffers, draw = Buffers(), GENERATORS[name][2]
    for _ in range(2):
        snapshot = buffers.snapshot(entries_of({"it": SetsAGenerator(name)}))
        drawn = draw()
        write(tmp_path, [snapshot])
        assert draw() != drawn


class Deletes(Plain):
    def __del__(self):
        self.path.unlink(missing_ok=True)


class RegistersAFinalizer(Plain):
    def __setstate__(self, state):
        weakref.finalize(self, state["path"].unlink, missing_ok=True)


@pytest.mark.parametrize("cls", [Deletes, RegistersAFinalizer])
def test_a_save_runs_no_finalizer(tmp_path, cls):
    buffers, state = Buffers(), {"it": [cls(path=tmp_path / "scratch")]}
    (tmp_path / "scratch").touch()
    for _ in range(2):
        write(tmp_path, [buffers.snapshot(entries_of(state))])
    gc.collect()
    assert (tmp_path / "scratch").exists()


@pytest.mark.parametrize("view", [lambda weight: weight, lambda weight: weight[1]])
@pytest.mark.parametrize("was_shared", [False, True])
@pytest.mark.parametrize("hold", [lambda value: value, lambda value: Record(linear(3), value)])
def test_tensors_share_memory_only_if_they_did_at_the_save(tmp_path, view, was_shared, hold):
    model, fresh = linear(1), linear(0)
    best = view(model.state_dict()["weight"])
    save(tmp_path, {"best": hold([best if was_shared else copy.deepcopy(best)]), "model": hold(model)})
    state = {"best": hold([view(fresh.state_dict()["weight"])]), "model": hold(fresh)}
    assert restore(tmp_path, state).warnings == [] and describe(fresh) == describe(model)
    fresh.weight.detach().zero_()
    (restored,) = getattr(state["best"], "second", state["best"])
    assert torch.equal(restored, best * 0 if was_shared else best)
    assert set(pickle.loads((tmp_path / "structure-0.pkl").read_bytes())) >= {"best", "model", None}


def test_a_held_modules_attributes_lead_to_its_own_parts_and_its_holder(tmp_path):
    first, fresh = (Plain(module=torch.nn.Sequential(linear(seed))) for seed in (1, 0))
    first.module.links = [first.module[0], first.module[0].bias, first]
    save(tmp_path, {"run": first})
    assert restore(tmp_path, {"run": fresh}).warnings == []
    assert list(map(id, fresh.module.links)) == list(map(id, [fresh.module[0], fresh.module[0].bias, fresh]))


def test_copies_that_refer_to_each_other_are_refused_untouched(tmp_path):
    first, fresh = trainer(1, width=3), trainer(0)
    first.model.optimizer = first.optimizer
    save(tmp_path, {"run": first, "other": linear(1)})
    state = {"run": fresh, "other": linear(0)}
    with pytest.raises(CheckpointError, match="refer to each other"):
        restore(tmp_path, state)
    assert describe(state["other"]) == describe(linear(0))
