"""States of very many small parts: their stored size, and all that the shortcuts for them must leave as it is."""

import gc
import io
import pickle
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from ray_resilience._compat.torch import checkpoint as torch_checkpoint
from ray_resilience.errors import CheckpointError
from tests.unit.state_files import restore, save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def counts(size, offset=0):
    return {f"t{index}": index + offset for index in range(size)}


def floats(seed):
    generator = random.Random(seed)
    return [generator.random() for _ in range(20_000)]


def exported(folder):
    dcp_to_torch_save(folder, folder / "whole.pt")
    return torch.load(folder / "whole.pt", weights_only=False)


BULK = {
    "dict": lambda seed: {"counts": counts(20_000, seed)},
    "list": lambda seed: {"losses": floats(seed)},
    "records": lambda seed: {"log": [{"step": index, "seen": [seed, str(index)]} for index in range(3000)]},
    "many dicts": lambda seed: {f"g{group}": counts(200, seed + group) for group in range(50)},
    "entries": lambda seed: counts(3000, seed),
    "beside a tensor": lambda seed: {"mixed": {"weight": torch.tensor(seed), **counts(5000, seed)}},
}


@pytest.mark.parametrize("seeds", [[1], [1, 1], [1, 2]], ids=["one rank", "equal ranks", "unequal ranks"])
@pytest.mark.parametrize("kind", BULK)
def test_plain_values_take_at_most_twice_their_pickle_and_come_back(tmp_path, kind, seeds):
    make = BULK[kind]
    save(tmp_path, *map(make, seeds))
    stored = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert stored <= 2 * sum(len(pickle.dumps(make(seed))) for seed in set(seeds))
    state = make(9)
    assert restore(tmp_path, state, rank=len(seeds) - 1).warnings == []
    assert state == make(seeds[-1])


def test_a_compressed_structure_opens_with_plain_pickle_as_earlier_releases_do(tmp_path):
    save(tmp_path, {"counts": counts(20_000)})
    stored = (tmp_path / "structure-0.pkl").read_bytes()
    file = io.BytesIO(stored)
    assert b"zlib" in stored and pickle.loads(pickle.load(file)["counts"]) == counts(20_000)
    assert pickle.load(file) == {"shared_memory": {}}


def test_a_large_dict_is_replaced_whole_around_its_live_tensors(tmp_path):
    save(tmp_path, {"mixed": {"weight": torch.ones(2), **counts(2000)}})
    weight = torch.zeros(2)
    state = {"mixed": {"weight": weight, "extra": 1}}
    assert restore(tmp_path, state).warnings == []
    assert state["mixed"].pop("weight") is weight and weight.tolist() == [1, 1] and state["mixed"] == counts(2000)


def test_missing_and_extra_entries_among_many_are_named(tmp_path):
    save(tmp_path, {**counts(2000), "held": {"model": torch.nn.ReLU()}})
    state = {**counts(1999, 5), "new": 7, "held": None, "hel": None}
    absent, unbuilt, unused = restore(tmp_path, state).warnings
    assert state == {**counts(1999), "new": 7, "held": None, "hel": None}
    assert absent.endswith("left as they are: new, hel.") and unused.endswith("not restored: held.model, t1999.")
    assert unbuilt.startswith("These held objects") and unbuilt.endswith(": held.")


def test_torch_exports_every_plain_value(tmp_path):
    state = {"counts": counts(2000), "losses": floats(0), "config": {"a": {"b": 1}}, "step": 3}
    save(tmp_path, state | {"mixed": {"weight": torch.tensor(1), **counts(2000)}})
    assert exported(tmp_path) == state | {"mixed": {"weight": 1}, "mixed.#values": counts(2000)}
    save(tmp_path, counts(2000))
    assert exported(tmp_path) == {"#values": counts(2000)}


def test_one_value_that_torch_refuses_does_not_take_the_others_from_it(tmp_path, monkeypatch):
    save_value = torch_checkpoint.save_without_crc32

    def refuse(value, *arguments, **options):
        if value == "bad" or isinstance(value, dict):
            raise RuntimeError
        save_value(value, *arguments, **options)

    monkeypatch.setattr(torch_checkpoint, "save_without_crc32", refuse)
    save(tmp_path, {"counts": {"first": "bad", **counts(1000)}})
    assert exported(tmp_path) == {"counts": counts(1000)}


def test_torch_loads_small_values_and_any_optimizer_by_leaf_beside_bulk_data(tmp_path):
    def optimizer(lr):
        return torch.optim.SGD([{"params": [torch.ones(1, requires_grad=True)]} for _ in range(150)], lr=lr)

    save(tmp_path, {"optimizer": optimizer(0.5), "config": counts(50), "counts": counts(2000)})
    wanted = {"optimizer": optimizer(0.1), "config": counts(50, 1), "counts": None}
    dcp.load(wanted, checkpoint_id=tmp_path)
    assert (wanted["config"], wanted["counts"]) == (counts(50), counts(2000))
    assert {group["lr"] for group in wanted["optimizer"].param_groups} == {0.5}


@pytest.mark.parametrize("rows", [10, 249, 300])
def test_torch_loads_a_scheduler_however_long_the_history_beside_it_is(tmp_path, rows):
    def state(epoch):
        scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1, requires_grad=True)]), 3)
        scheduler.last_epoch = epoch
        return {"optimizer": scheduler.optimizer, "scheduler": scheduler}

    save(tmp_path, {**state(77), "history": [dict.fromkeys("abcd", row) for row in range(rows)]})
    dcp.load(wanted := state(0), checkpoint_id=tmp_path)
    assert wanted["scheduler"].last_epoch == 77


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int64, torch.complex64, torch.float8_e4m3fn]
)
def test_alike_small_tensors_share_one_torch_load(tmp_path, monkeypatch, dtype):
    saved = [(torch.randn(4, 6) * 3).round().to(dtype) for _ in range(20)]
    save(tmp_path, {"experts": saved})
    live = [torch.zeros(6, 4, dtype=dtype).T if index % 2 else None for index in range(20)]
    state, loads, load = {"experts": list(live)}, [], torch.load
    monkeypatch.setattr(torch, "load", lambda *arguments, **options: loads.append(1) or load(*arguments, **options))
    restore(tmp_path, state)
    assert [tensor.tolist() for tensor in state["experts"]] == [tensor.tolist() for tensor in saved]
    assert len(loads) == 1 and state["experts"][1] is live[1]


def test_pieces_that_only_look_alike_in_the_metadata_are_each_loaded_by_torch(tmp_path):
    """torch's own writer keeps strides and storage offsets."""
    values = torch.arange(8.0)
    pieces = [values[:4].clone().view(2, 2), values[4:].clone().view(2, 2).T, (-values[:4]).view(2, 2).T]
    pieces += [values[4:].view(2, 2), (-values)[4:].view(2, 2)]
    placed = []
    with (tmp_path / "data").open("wb") as file:
        for index, piece in enumerate(pieces):
            start, key = file.tell(), str(index)
            torch.save(piece, file)
            place = ("data", start, file.tell() - start)
            placed.append(torch_checkpoint.Placed(key, (key,), *place, piece.dtype, (2, 2), (0, 0), (2, 2)))
    torch_checkpoint.write_metadata(tmp_path, placed)
    targets, reader = {item.key: torch.empty(2, 2) for item in placed}, torch_checkpoint.Reader(tmp_path)
    assert reader.plan(targets) == {"data"}
    reader.read()
    torch.testing.assert_close(list(targets.values()), pieces, rtol=0, atol=0)


def test_a_file_that_ends_early_is_not_read_as_values(tmp_path):
    save(tmp_path, {"experts": [torch.rand(256) for _ in range(3)]})
    file = tmp_path / "__0_0.distcp"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises((RuntimeError, OSError)):
        restore(tmp_path, {"experts": None})


def test_a_plain_module_is_filled_without_torchs_scan_of_its_keys(tmp_path, monkeypatch):
    saved, fresh = (torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(3)) for _ in range(2))
    save(tmp_path, {"model": saved})
    stale = fresh[0](torch.ones(2, requires_grad=True)).sum()
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_: pytest.fail("it has scanned them"))
    restore(tmp_path, {"model": fresh})
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize(
    "way", ["pre hook", "post hook", "load_state_dict", "_load_from_state_dict", "on the instance"]
)
def test_a_modules_own_loading_code_runs(tmp_path, way):
    calls = []

    def method(self, *arguments):
        calls.append(way)
        return getattr(torch.nn.Module, way)(self, *arguments)

    layer = type("Layer", (torch.nn.Linear,), {way: method})(2, 2)
    model = layer if way == "load_state_dict" else torch.nn.Sequential(layer)
    if way.endswith("hook"):
        getattr(layer, f"register_load_state_dict_{way.replace(' ', '_')}")(lambda *_: calls.append(way))
    elif way == "on the instance":
        model.load_state_dict = lambda _: calls.append(way)
    save(tmp_path, {"model": model})
    restore(tmp_path, {"model": model})
    assert calls == [way]


class GivesCopies(torch.nn.Linear):
    def state_dict(self):
        return {name: tensor.clone() for name, tensor in super().state_dict().items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make", [lambda: GivesCopies(2, 2), lambda: torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2))]
)
def test_a_module_with_an_unusual_state_dict_is_loaded(tmp_path, make):
    saved, fresh = make(), make()
    save(tmp_path, {"model": saved})
    restore(tmp_path, {"model": fresh})
    assert torch.equal(fresh.weight, saved.weight)


def test_views_of_one_buffer_in_any_order_keep_it_unless_they_overlap(tmp_path):
    starts = [8, 0, 12, 4]
    save(tmp_path, {"views": [torch.full((4,), float(start)) for start in starts], "wide": [torch.full((3,), -1.0)]})
    flat = torch.zeros(16)
    state = {"views": [flat[start : start + 4] for start in starts], "wide": [flat[3:6]]}
    restore(tmp_path, state)
    assert flat.tolist() == [0] * 4 + [4] * 4 + [8] * 4 + [12] * 4 and state["wide"][0].tolist() == [-1] * 3


def test_the_garbage_collector_is_left_as_it_was(tmp_path):
    save(tmp_path, {"model": torch.nn.Linear(2, 2)})
    before = gc.get_threshold()
    restore(tmp_path, {"model": torch.nn.Linear(2, 2)})
    with pytest.raises(CheckpointError):
        restore(tmp_path, {"model": torch.nn.Linear(2, 3)})
    assert gc.get_threshold() == before and before[2] < 1 << 30
