"""One driver at a time, with the lease's times cut to fractions of a second."""

import dataclasses
import json
import pickle
import shutil
import subprocess
import sys
import threading
import time

import pyarrow.fs
import pytest

from ray_resilience._compat.ray import manager as ray_manager
from ray_resilience.checkpoint.controller import lease
from ray_resilience.checkpoint.controller.lease import Lease
from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.errors import RunInUseError
from ray_resilience.storage import Store
from ray_resilience.threads import in_background
from testbed.cluster import wait_until
from testbed.stores import FaultyStore

FOREVER = 1e6


@pytest.fixture
def store(tmp_path):
    return Store(pyarrow.fs.LocalFileSystem(), str(tmp_path / "run"), 30)


@pytest.fixture
def driver(store, monkeypatch):
    """Returns a function that takes the run. Nothing expires unless the test says so."""
    for name, seconds in {"HEARTBEAT_S": 0.05, "EXPIRY_S": FOREVER, "_POLL_S": 0.02, "_RECHECK_S": 0.05}.items():
        monkeypatch.setattr(lease, name, seconds)
    made = []

    def take(job="job", through=store):
        made.append(held := Lease(through, job))
        held.acquire()
        return held

    yield take
    for held in made:
        held.release(finished=False, within_s=1)


@pytest.fixture
def silent(driver, monkeypatch):
    """A driver whose heartbeat has stopped, and a short wait for it."""
    with monkeypatch.context() as patch:
        patch.setattr(Lease, "_hold", lambda *_: None)
        patch.setattr(lease, "TRUSTED_S", 0.1)
        held = driver("silent")
    monkeypatch.setattr(lease, "EXPIRY_S", 0.2)
    return held


def test_a_living_driver_is_named_and_one_that_has_ended_gives_way(driver):
    first = driver("0700")
    with pytest.raises(RunInUseError, match=r"Ray job 0700, whose controller is process \d+ on .* still training"):
        driver()
    first.fence.look_for_a_successor()
    first.release(finished=False, within_s=30)
    assert driver().fence.claim.number == 2


def test_one_heartbeat_that_hangs_does_not_silence_a_living_driver(driver, store, tmp_path, monkeypatch):
    link = FaultyStore(tmp_path / "control")
    link.arm("hang", r"\.heartbeat$", seconds=FOREVER)
    driver(through=dataclasses.replace(store, filesystem=link.filesystem, timeout_s=FOREVER))
    wait_until(lambda: link.events("hang"))
    monkeypatch.setattr(lease, "EXPIRY_S", 10)
    with pytest.raises(RunInUseError, match="still training"):
        driver()


def test_a_killed_driver_on_this_machine_is_not_waited_for(driver, store):
    script = (
        "import os, pyarrow.fs; from ray_resilience.checkpoint.controller.lease import Lease, Store;"
        f"Lease(Store(pyarrow.fs.LocalFileSystem(), {store.root!r}, 30), 'job').acquire(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert driver().fence.claim.number == 2


def test_a_driver_elsewhere_that_fell_silent_long_ago_is_not_waited_for(driver, store):
    store.write(f"{lease.FOLDER}/0007-ab.holder", json.dumps({"time": time.time() - 3600}).encode())
    assert driver().fence.claim.number == 8


def test_a_torn_claim_expires_like_any_other(driver, store, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_S", 0.1)
    store.write(f"{lease.FOLDER}/0001-ab.holder", b'{"ho')
    store.write(f"{lease.FOLDER}/notes.txt", b"")
    assert driver().fence.claim.number == 2


def test_a_driver_that_was_taken_for_dead_neither_writes_nor_deletes(driver, silent, store):
    store.write("kept", b"1")
    driver("successor")
    fenced = dataclasses.replace(store, fence=silent.fence)
    for stale in (pickle.loads(pickle.dumps(fenced)), fenced):  # As its workers have it, and itself.
        with pytest.raises(RunInUseError, match=r"Ray job successor.* has taken over"):
            stale.overwrite("kept", b"2")
        with pytest.raises(RunInUseError):
            stale.delete("kept")
    assert store.read("kept", 9) == b"1"


def test_a_write_that_waited_out_an_outage_does_not_land_after_a_takeover(driver, store, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "TRUSTED_S", 0.1)
    link = FaultyStore(tmp_path / "control")
    cut_off = dataclasses.replace(store, filesystem=link.filesystem)
    first = driver(through=cut_off)
    link.go_down(FOREVER)
    writing = in_background(dataclasses.replace(cut_off, fence=first.fence).overwrite, "list", b"stale")
    wait_until(lambda: link.events("refused"))
    monkeypatch.setattr(lease, "EXPIRY_S", 0.4)
    driver()
    link.go_down(0)
    assert isinstance(writing.exception(30), RunInUseError) and not (tmp_path / "run" / "list").exists()


def test_a_silent_driver_without_a_successor_goes_on(silent, store):
    wait_until(lambda: not silent.fence.is_trusted)
    dataclasses.replace(store, fence=silent.fence).write("file", b"1")
    assert store.read("file", 9) == b"1"


def test_a_run_that_was_deleted_and_begun_again_is_not_the_old_drivers(driver, silent, store):
    shutil.rmtree(store.root)
    silent.fence.look_for_a_successor()
    driver()
    with pytest.raises(RunInUseError):
        silent.fence.look_for_a_successor()


def test_of_drivers_that_start_together_one_gets_in(driver, monkeypatch):
    together, describe = threading.Barrier(4), lease._this_process
    waited = set()

    def claim_together(job):
        if job not in waited:
            waited.add(job)
            together.wait(30)
        return describe(job)

    monkeypatch.setattr(lease, "_this_process", claim_together)
    errors = [start.exception(60) for start in [in_background(driver, f"job {number}") for number in range(4)]]
    assert sorted(type(error).__name__ for error in errors) == ["NoneType", *["RunInUseError"] * 3]


def test_a_claim_that_is_withdrawn_does_not_hide_the_living_driver_behind_it(driver, store, monkeypatch):
    living, contender = driver("living"), lease.Claim(2, "ab")
    outwait = Lease._outwait

    def withdraw_first(self, claim):
        if claim == contender:
            store.write(contender.file("withdrawn"), b"")
        return outwait(self, claim)

    monkeypatch.setattr(living.fence, "look_for_a_successor", lambda: None)
    store.write(contender.file("holder"), b"{}")
    monkeypatch.setattr(Lease, "_outwait", withdraw_first)
    with pytest.raises(RunInUseError, match=r"Ray job living.* still training"):
        driver()
    assert lease._claims_in(store).keys() == {living.fence.claim}


@pytest.mark.parametrize("finished", [False, True])
def test_a_successor_learns_the_nodes_of_an_unfinished_run(driver, store, finished):
    first = driver()
    first.note_nodes({"node-a"})
    first.release(finished, within_s=30)
    assert driver().earlier_nodes == (set() if finished else {"node-a"})


def test_a_disk_refuses_a_driver_that_has_a_successor_there(tmp_path):
    disk = Disk(tmp_path)
    disk.take_over(1, 1, [0])
    disk.require_no_successor(1)
    disk.take_over(2, 1, [0])
    disk.require_no_successor(2)
    with pytest.raises(RunInUseError, match="taken over"):
        disk.require_no_successor(1)


def test_rays_default_names_are_recognised(tmp_path):
    import ray.train

    assert ray_manager.is_a_default_name(f"bucket/{ray.train.RunConfig(storage_path=str(tmp_path)).name}")
    assert not ray_manager.is_a_default_name("bucket/ray_train_run-2026/mine")
