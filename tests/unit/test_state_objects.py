"""Objects that hold modules, shared things, what is refused, and what earlier releases stored."""

import dataclasses
import enum
import gc
import pickle
import random
import threading
import weakref
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from ray_resilience import PerRank, RngState
from ray_resilience.checkpoint.worker.state import structure
from ray_resilience.checkpoint.worker.state.entries import entries_of
from ray_resilience.checkpoint.worker.state.snapshot import Buffers
from ray_resilience.errors import CheckpointError, ConfigError
from testbed import plain
from tests.unit import state_samples as samples
from tests.unit.state_files import restore, save, write
from tests.unit.state_samples import Plain, Record, describe, linear, trained

FIRST_RELEASE = Path(__file__).parents[1] / "fixtures" / "format-1-state"


def test_a_module_beside_its_score_in_a_tuple(tmp_path):
    save(tmp_path, {"best": (linear(1), 0.3)})
    module = linear(0)
    state = {"best": (module, None)}
    assert restore(tmp_path, state).warnings == []
    assert state["best"] == (module, 0.3) and describe(module) == describe(linear(1))
    assert "Build the same objects before restore" in restore(tmp_path, {"best": None}).warnings[0]


def test_what_the_first_release_stored_opens():
    state = samples.stored_by_the_first_release(0)
    (warning,) = restore(FIRST_RELEASE, state).warnings
    assert describe(state) == describe(samples.stored_by_the_first_release(1))
    assert "replaced by a copy" in warning and "record.first" in warning


def test_a_trainer_object_is_restored_in_place_and_training_goes_on(tmp_path):
    def trainer(seed):
        module, optimizer = trained(seed)
        result = Plain(module=module, optimizer=optimizer, steps=seed, rng=PerRank(RngState()))
        result.callbacks = [Plain(trainer=result, on_step=optimizer.zero_grad)]
        return result

    first, fresh = trainer(1), trainer(0)
    first.added_later, first.module.temperature = "kept", 0.5
    save(tmp_path, {"trainer": first})
    drawn, module, state = random.random(), fresh.module, {"trainer": fresh}
    assert restore(tmp_path, state).warnings == []
    assert state["trainer"] is fresh and fresh.module is module and random.random() == drawn
    assert (fresh.steps, fresh.added_later, module.temperature) == (1, "kept", 0.5)
    assert fresh.callbacks[0].trainer is fresh and fresh.callbacks[0].on_step.__self__ is fresh.optimizer
    for each in (first, fresh):
        samples.step(each.module, each.optimizer)
    assert describe(module) == describe(first.module)


@pytest.mark.parametrize("fresh", [lambda: None, lambda: Record(linear(0), None), lambda: Record(linear(0, 5), None)])
def test_held_objects_that_the_state_lacks_come_back_as_copies_that_belong_together(tmp_path, fresh):
    first, state = Record(*trained(1)), {"run": fresh()}
    save(tmp_path, {"run": first})
    restore(tmp_path, state)
    for each in (first, state["run"]):
        samples.step(each.first, each.second)
    assert describe(state["run"]) == describe(first)


def test_an_optimizer_of_a_held_tensor_steps_that_tensor(tmp_path):
    weight = torch.nn.Parameter(torch.ones(2))
    save(tmp_path, {"run": Record(weight, torch.optim.SGD([weight]))})
    state = {"run": None}
    restore(tmp_path, state)
    assert state["run"].second.param_groups[0]["params"][0] is state["run"].first


def test_a_value_that_refers_to_the_model_refers_to_the_live_one(tmp_path):
    def state(seed):
        model, history = linear(seed), [seed]
        averages = {parameter: parameter.detach() * 2 for parameter in model.parameters()}
        return {"model": model, "set": {model}, "averages": averages, "history": history, "again": history}

    first, fresh = state(1), state(0)
    first["state"], fresh["state"] = first, fresh
    save(tmp_path, first)
    restore(tmp_path, fresh)
    assert fresh["set"] == {fresh["model"]} and fresh["averages"][fresh["model"].bias].tolist() == [-2, -2]
    assert fresh["history"] is fresh["again"] and fresh["history"] == [1] and fresh["state"] is fresh
    with pytest.raises(CheckpointError, match="set refers to model, which this state lacks"):
        restore(tmp_path, {"set": None})


def test_held_per_rank_state_is_left_after_a_resize(tmp_path):
    save(tmp_path, *({"run": Record(linear(1), PerRank(rank))} for rank in (0, 1)))
    state = {"run": Record(linear(0), PerRank(9))}
    (warning,) = restore(tmp_path, state, rank=2, resized=True).warnings
    assert "left as it is: run.second" in warning and describe(state["run"]) == describe(Record(linear(1), PerRank(9)))


def test_tensors_that_share_memory_only_in_the_fresh_state_are_parted(tmp_path):
    saved = {name: torch.full(shape, float(len(name))) for name, shape in (("a", (3,)), ("bb", (3,)), ("part", (2,)))}
    saved["expanded"] = torch.arange(3.0)
    save(tmp_path, saved)
    zeros = torch.zeros(3)
    state = {"a": zeros, "bb": zeros, "part": zeros[1:], "expanded": torch.zeros(1).expand(3)}
    restore(tmp_path, state)
    assert describe(state) == describe(saved) and state["a"] is zeros


def test_a_model_with_an_expanded_buffer_and_one_that_is_tied_only_here(tmp_path):
    def model(seed):
        result = torch.nn.Sequential(linear(seed), linear(seed + 1))
        result.register_buffer("mask", torch.tensor([seed]).expand(3))
        return result

    save(tmp_path, {"model": model(1)})
    state = {"model": model(0)}
    restore(tmp_path, state)
    assert describe(state) == describe({"model": model(1)})
    state["model"][1].weight = state["model"][0].weight
    with pytest.raises(CheckpointError, match=r"model\.1\.weight is tied to another tensor here"):
        restore(tmp_path, state)


def test_a_placeholder_of_another_shape_or_type_does_not_cut_the_value(tmp_path):
    saved = {"best": torch.tensor(0.3), "losses": torch.ones(3), "precise": torch.tensor(0.1, dtype=torch.float64)}
    save(tmp_path, saved)
    state = {"best": torch.tensor(0), "losses": torch.empty(0), "precise": torch.tensor(0.0)}
    replaced, rounded = restore(tmp_path, state).warnings
    assert (state["best"], state["losses"].tolist()) == (saved["best"], [1, 1, 1])
    assert replaced.endswith("in place: best, losses.") and rounded.endswith("rounded: precise.")
    with pytest.raises(CheckpointError, match=r"losses is \(3,\) in it"):
        restore(tmp_path, {"losses": torch.nn.Parameter(torch.ones(2))})


def test_new_tensors_keep_their_layout_and_can_be_trained(tmp_path):
    weight = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    save(tmp_path, {"weight": torch.nn.Parameter(weight), "frozen": torch.ones(2)})
    with torch.inference_mode():
        state = {"weight": None, "frozen": torch.zeros(2)}
        restore(tmp_path, state)
    assert state["weight"].stride() == weight.stride() and not state["weight"].is_inference()
    assert state["frozen"].tolist() == [1, 1]


def test_a_sparse_parameter_stays_the_one_that_is_trained(tmp_path):
    save(tmp_path, {"weight": torch.nn.Parameter(torch.eye(2).to_sparse())})
    weight = torch.nn.Parameter(torch.ones(2, 2).to_sparse())
    state = {"weight": weight}
    restore(tmp_path, state)
    assert state["weight"] is weight and torch.equal(weight.to_dense(), torch.eye(2))


def test_a_class_of_the_drivers_script_comes_back_as_this_process_has_it(tmp_path):
    def state(steps):
        @dataclasses.dataclass
        class Progress:
            phase: enum.Enum
            steps: int

        return {"progress": Progress(enum.Enum("Phase", "WARM_UP DECAY")(steps), steps)}

    save(tmp_path, state(2))
    structures = pickle.loads((tmp_path / "structure-0.pkl").read_bytes())
    fresh = state(1)
    progress, phases = type(fresh["progress"]), type(fresh["progress"].phase)
    restore(tmp_path, fresh)
    assert fresh["progress"] == progress(phases.DECAY, 2) and structure.is_graph(structures["progress"])


def test_bytecode_of_another_python_is_refused(tmp_path, monkeypatch):
    save(tmp_path, {"function": lambda: 1, "path": Path("a")})
    monkeypatch.setattr(structure, "PYTHON", (3, 0))
    with pytest.raises(CheckpointError, match="a function in function as bytecode of Python 3"):
        restore(tmp_path, {"function": None})


class TwoArgumentError(Exception):
    def __init__(self, first, second):
        super().__init__(first)


class LoadsIfSmall:
    def __init__(self, size):
        self.size = size

    def __setstate__(self, state):
        if state["size"] > 1:
            raise ValueError("too large")


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (TwoArgumentError(1, 2), r"state\['it'\] cannot be saved: it pickles, but does not load again"),
        (Record(linear(0), threading.Lock()), r"state\['it'\] cannot be saved \(TypeError"),
        (Record(linear(0), LoadsIfSmall(2)), "too large"),
        ({RngState()}, "holds an RngState where restore cannot reach it"),
        ({"a": torch.ones(1), "a@rank1": torch.ones(1)}, "one rank's version of 'it.a'"),
    ],
)
def test_what_would_not_come_back_is_refused_before_save_returns(value, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Buffers().snapshot(entries_of({"it": value}))


def test_a_value_that_stops_loading_fails_its_write_on_any_rank(tmp_path):
    buffers = Buffers()
    buffers.snapshot(entries_of({"it": LoadsIfSmall(1)}))
    snapshots = [Buffers().snapshot(entries_of({"it": 0})), buffers.snapshot(entries_of({"it": LoadsIfSmall(2)}))]
    with pytest.raises(ConfigError, match="does not load again"):
        write(tmp_path, snapshots)


class DrawsAsItLoads:
    def __reduce__(self):
        return torch.nn.Linear, (2, 2)


def test_trying_a_value_does_not_change_the_runs_random_numbers(tmp_path):
    buffers, before = Buffers(), torch.get_rng_state()
    for _ in range(2):
        write(tmp_path, [buffers.snapshot(entries_of({"it": DrawsAsItLoads()}))])
    assert torch.equal(torch.get_rng_state(), before)


def test_a_held_template_and_a_held_broadcast_take_no_memory(tmp_path):
    save(tmp_path, {"it": Record(torch.nn.Linear(2, 2, device="meta"), torch.tensor(7).expand(1 << 20, 1 << 20))})
    state = {"it": None}
    restore(tmp_path, state)
    assert (
        state["it"].first.weight.is_meta and state["it"].second[-1, -1] == 7 and state["it"].second.stride() == (0, 0)
    )


def test_a_class_that_is_gone_is_named_at_the_restore(tmp_path, monkeypatch):
    save(tmp_path, {"it": Plain(a=1)})
    monkeypatch.delattr(samples, "Plain")
    with pytest.raises(CheckpointError, match=r"state\['it'\] cannot be loaded \(AttributeError"):
        restore(tmp_path, {"it": None})


def test_a_usual_state_is_stored_as_trees_and_no_private_name_is_stored(tmp_path):
    usual = plain.new_state(0)
    plain.take_step(usual)
    for stored in Buffers().snapshot(entries_of(usual)).structures.values():
        assert not structure.is_graph(stored)
    save(tmp_path, samples.stored_by_the_first_release(1))
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"PerRank" in stored and b"ray_resilience." not in stored


@pytest.mark.filterwarnings("ignore")
def test_stock_torch_exports_special_tensors_and_objects(tmp_path):
    values = torch.eye(2)
    state = {
        "model": {"dense": values, "sparse": values.to_sparse()},
        "object": Plain(values=values),
        "pair": [1, values],
    }
    save(tmp_path, state | {"run": Record(linear(1), 3)})
    dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt", weights_only=False)
    assert all(
        describe(dict(sorted(whole[key].items())) if key == "model" else whole[key]) == describe(state[key])
        for key in state
    )
    assert torch.equal(whole["run"]["first"]["weight"], linear(1).weight)


@pytest.mark.parametrize("wrap", [lambda tensor: [tensor], lambda tensor: Record(linear(0), tensor)])
def test_a_snapshot_lets_go_of_the_tensors_without_waiting_for_the_garbage_collector(wrap):
    buffers = Buffers()
    buffers.snapshot(entries_of({"it": wrap(torch.ones(2))}))
    tensor = torch.ones(2)
    gc.disable()
    try:
        snapshot = buffers.snapshot(entries_of({"it": wrap(tensor)}))
        tensor = weakref.ref(tensor)
        assert tensor() is None and snapshot.pieces
    finally:
        gc.enable()
