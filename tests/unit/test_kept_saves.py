"""What stays on the disks and in the store when nodes do not answer, scores are odd, or removals fail."""

import contextlib
import json
import math
import threading
import time
from pathlib import Path

import pytest

from ray_resilience.checkpoint.controller import index, lifecycle
from ray_resilience.checkpoint.format import catalog
from ray_resilience.checkpoint.node import transfer
from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.errors import StorageError
from ray_resilience.threads import finishes, in_background
from tests.unit.world import World


@pytest.fixture
def world(tmp_path):
    with contextlib.closing(World(tmp_path, num_to_keep=1)) as world:
        yield world


def saves_on(disk):
    return {path.name for path in disk.root.glob("checkpoint_*")}


@pytest.mark.parametrize("finalized", [False, True])
@pytest.mark.parametrize("silent_in", [Disk.take_over, Disk.held, Disk.describe, Disk.finalize, transfer.upload])
def test_a_node_that_does_not_answer_is_not_an_empty_node(world, finalized, silent_in):
    world.save(1)
    world.upload()
    name, away = world.save(2, tell=finalized), world.disks[1]
    world.crash()
    asked = []
    world.silent = lambda function, disk: function is silent_in and disk == away and not asked.append(disk)
    world.idle, world.disks[1] = [away], world.new_disk("c")
    world.restart()
    world.upload()
    world.attempt.leave_only_unstored_saves()
    assert bool(asked) != (finalized and silent_in in (Disk.describe, Disk.finalize))
    assert (name in world.stored()) != bool(asked)

    world.crash()
    away.root.mkdir(exist_ok=True)
    world.silent, world.idle, world.disks = lambda *_: False, [], [Disk(world.disks[0].root), away]
    world.disks[0].root.mkdir(exist_ok=True)
    world.launch()
    assert world.restore() == name


def test_a_commit_that_cannot_be_read_is_not_a_missing_one(world, monkeypatch):
    name, read = world.save(1, tell=False), Path.read_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda path: read(path.parent if path.name == "receipt-1.json" else path))
        world.restart()
        assert world.restore() is None
    world.restart()
    assert world.restore() == name


def test_a_save_in_doubt_goes_once_a_newer_one_is_stored(world):
    doubtful = world.save(1, tell=False)
    world.crash()
    world.disks[1] = world.new_disk("c")
    world.restart()
    newer = world.save(1)
    assert saves_on(world.disks[0]) == {doubtful, newer}
    world.upload()
    assert saves_on(world.disks[0]) == {newer}


@pytest.mark.parametrize("order", ["min", "max"])
@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf, None, "high", [1.0], {"b": 1}, "absent"])
def test_an_odd_score_is_never_the_best(tmp_path, order, odd):
    config = {"num_to_keep": 1, "checkpoint_score_attribute": "eval/loss", "checkpoint_score_order": order}
    with contextlib.closing(World(tmp_path, **config)) as world:
        best = world.save(1, {"eval": {"loss": 0.5}})
        for step in (2, 3):
            last = world.save(step, {"eval": {} if odd == "absent" else {"loss": odd}})
            world.upload()
            world.launch()
            assert list(world.registry.registered()) == [best, last]
        assert [result.metrics["eval"].get("loss") for result in world.manager.best_checkpoint_results] == [0.5]


def test_a_list_that_ranks_an_odd_score_first_is_sorted_as_it_opens(tmp_path):
    with contextlib.closing(World(tmp_path, num_to_keep=2, checkpoint_score_attribute="a")) as world:
        good, _ = world.save(1, {"a": 1}), world.save(2, {"a": 2})
        world.upload()
        world.stop()
        file = world.run / "checkpoint_manager_snapshot.json"
        snapshot = json.loads(file.read_text())
        snapshot["checkpoint_results"][-1]["metrics"]["a"] = None  # As Ray stores infinity.
        file.write_text(json.dumps(snapshot))
        world.launch()
        last = world.save(3, {"a": 0})
        world.upload()
        assert list(world.registry.registered()) == [good, last]


def test_a_burst_waits_for_a_store_that_keeps_up_and_skips_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(lifecycle, "SKIP_AFTER_S", 1000)
    with contextlib.closing(World(tmp_path)) as world:
        names = [world.save(step) for step in range(5)]
        room = in_background(world.attempt.await_room, 6)
        assert not finishes(room, 0.3)
        world.upload()
        assert room.result(10) >= 6 and world.stored() == set(names)


def test_a_stuck_store_holds_saves_up_once_and_the_disks_stay_bounded(world, monkeypatch):
    world.save(0)
    world.upload()
    monkeypatch.setattr(lifecycle, "SKIP_AFTER_S", 0.5)
    names = []
    for step in range(1, 20):
        world.attempt.await_room(world.saves + 1)
        assert len(saves_on(world.disks[0])) <= 4
        names.append(world.save(step))
        world.await_upload_start(names[0])
    assert {names[0], *names[-2:]} <= saves_on(world.disks[0])
    assert world.index.table.grace_s(time.monotonic()) == 0


@pytest.mark.parametrize("fault", ["hangs", "fails"])
def test_removals_never_hold_up_an_upload_or_fail_a_run(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(index, "_REMOVAL_S", 0.1)
    over, tried = threading.Event(), []

    def remove(_store, _kind, name):
        tried.append(name)
        over.wait(None if fault == "hangs" else 0)
        raise StorageError("no")

    with contextlib.closing(World(tmp_path, num_to_keep=1)) as world:
        monkeypatch.setattr(catalog, "remove", remove)
        monkeypatch.setattr(catalog, "unmark", remove)
        for step in range(5):
            last = world.save(step)
            in_background(world.upload, False).result(30)
        in_background(world.index.close, 1000).result(30)
        over.set()
        assert tried and len(world.stored()) == 5
        assert last in (world.run / "checkpoint_manager_snapshot.json").read_text()
        world.attempt.end()
        world.uploader.close()
        world.attempt = world.index = None
        monkeypatch.undo()
        world.launch()
        newest = world.save(5)
        world.upload()
        assert world.stored() == {last, newest}
        assert not list(world.run.glob("resilience/uploading/*"))


def test_leftovers_without_a_list_of_attempts_are_restored(world):
    """As the first release left them."""
    name = world.save(1, tell=False)
    world.crash()
    for disk in world.disks:
        (disk.root / ".attempts.json").unlink()
    world.launch()
    assert world.restore() == name
