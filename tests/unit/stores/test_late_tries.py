"""No try can damage a committed checkpoint, however it fails and however late it wakes."""

import dataclasses
import gc
import os
import pickle
import subprocess
import sys
import threading
import time

import psutil
import pyarrow.fs
import pytest

from ray_resilience.checkpoint.format import catalog
from ray_resilience.errors import CheckpointError, DamagedCheckpointError, ResilienceError, StorageError
from ray_resilience.storage import Store
from ray_resilience.threads import finishes, in_background
from testbed.cluster import wait_until
from testbed.stores import FaultyStore
from tests.unit.stores.support import MIB, NEWEST, Nap, answering, store_in

HALVES = [os.urandom(11 * MIB), b"the rest"]
WHOLE = b"".join(HALVES)


@pytest.fixture(params=["s3", "gcs", "folder", "no rename"])
def store(request, tmp_path):
    if request.param in ("s3", "gcs"):
        return store_in(request.getfixturevalue(request.param))
    filesystem = pyarrow.fs.LocalFileSystem() if request.param == "folder" else FaultyStore(tmp_path / "c").filesystem
    return Store(filesystem, f"{tmp_path}/run", 20)


@pytest.fixture
def in_place(tmp_path):
    return Store(FaultyStore(tmp_path / "control").filesystem, f"{tmp_path}/run", 20)


def hasty(store):
    return dataclasses.replace(store, timeout_s=0.3)


def assert_whole(store):
    gc.collect()  # Arrow's streams publish when they are destroyed.
    stored = store.read("file", len(WHOLE) + 1)
    assert len(stored) == len(WHOLE) and (stored == WHOLE) is True


def await_tries(except_for):
    wait_until(lambda: all(each.name != "ray-resilience" for each in set(threading.enumerate()) - except_for))


def napping_in(monkeypatch, method):
    nap, original = Nap(), getattr(FaultyStore, method)
    monkeypatch.setattr(FaultyStore, method, lambda *args: nap() or original(*args))
    return nap


@pytest.mark.parametrize("written", [[], HALVES[:1], [bytes(len(WHOLE))]], ids=["at once", "half way", "checksum"])
def test_a_source_that_fails_publishes_nothing(store, written):
    fault = DamagedCheckpointError("the local copy is bad")

    def produce():
        yield from written
        raise fault

    store.write_stream("file", lambda: HALVES)
    for name in ("file", "new"):
        with pytest.raises(DamagedCheckpointError) as raised:
            store.write_stream(name, produce)
        assert raised.value is fault
    fault.__traceback__ = raised = None
    assert_whole(store)
    assert list(store.files("")) == ["file"]


def test_nor_does_it_when_the_process_exits(s3):
    program = """
import pickle, sys
from ray_resilience.errors import CheckpointError
def produce():
    yield b"half"
    raise CheckpointError("the disk failed")
pickle.load(sys.stdin.buffer).write_stream("file", produce)
"""
    s3.objects["run/file"] = WHOLE
    ended = subprocess.run([sys.executable, "-c", program], input=pickle.dumps(store_in(s3)), capture_output=True)
    assert ended.returncode == 1 and b"the disk failed" in ended.stderr
    assert_whole(store_in(s3))


def test_a_part_that_fails_publishes_nothing(s3):
    options = s3.filesystem.__reduce__()[1][0]
    store = Store(pyarrow.fs.S3FileSystem(**{**options, "background_writes": False}), store_in(s3).root, 0.3)
    s3.objects["run/file"] = WHOLE
    with (
        answering(s3, lambda request: len(request.body) == 10 * MIB, s3.error(400, "OperationAborted")),
        pytest.raises(StorageError),
    ):
        store.write_stream("file", lambda: HALVES)
    assert_whole(store_in(s3))


def test_an_upload_that_gcs_breaks_off_is_not_taken_for_done(gcs):
    def is_the_end(request):
        return f"-{33 * MIB - 1}/" in request.headers.get("Content-Range", "")

    with answering(gcs, is_the_end, gcs.error(410, "The session has gone"), times=1):
        store_in(gcs).write_stream("file", lambda: [bytes(3 * MIB)] * 11)
    assert store_in(gcs).files("") == {"file": 33 * MIB}


def test_a_given_up_try_wakes_after_a_later_driver_has_stored_the_save(bucket):
    nap, is_pruned, store = Nap(), False, store_in(bucket)  # Arrow makes no new S3 client while a request is held.

    def produce():
        yield HALVES[0]
        if is_pruned:
            raise DamagedCheckpointError("the local copy has been pruned")
        yield HALVES[1]

    bucket.intercept = lambda request: nap() if request.method == "POST" else None
    before = set(threading.enumerate())
    with pytest.raises(StorageError, match="no answer"):
        hasty(store).write_stream("file", produce)
    store.write_stream("file", lambda: HALVES)
    is_pruned = True
    nap.wake(join=False)
    await_tries(before)
    assert_whole(store_in(bucket))


def test_a_given_up_try_does_not_bring_a_deleted_file_back(bucket):
    nap, before = Nap(), set(threading.enumerate())
    bucket.intercept = lambda request: nap() if request.method == "POST" else None
    with pytest.raises(StorageError, match="no answer"):
        hasty(store_in(bucket)).write("file", b"data")
    nap.wake(join=False)
    await_tries(before)
    gc.collect()
    assert not bucket.objects


def test_without_rename_a_try_that_opens_late_leaves_the_file_whole(in_place, tmp_path, monkeypatch):
    def produce():
        try:
            with open(tmp_path / "local", "rb") as file:
                yield from iter(lambda: file.read(MIB), b"")
        except FileNotFoundError:
            raise DamagedCheckpointError("the local copy has been pruned") from None

    (tmp_path / "local").write_bytes(WHOLE)
    nap = napping_in(monkeypatch, "open_output_stream")
    with pytest.raises(StorageError, match="no answer"):
        hasty(in_place).write_stream("file", produce)
    in_place.write_stream("file", produce)
    (tmp_path / "local").unlink()
    nap.wake()
    assert_whole(in_place)


def test_without_rename_a_whole_file_is_not_opened_again_and_a_wrong_one_is(in_place):
    faulty = in_place.filesystem.handler
    in_place.write("file", bytes(len(WHOLE)))
    for _ in range(2):
        in_place.write_stream("file", lambda: HALVES)
    assert len(faulty.events("write")) == 2
    assert_whole(in_place)


@pytest.mark.parametrize("newer", [b"new list", None])
def test_an_overwrite_that_lands_late_is_undone(s3, newer):
    nap, before, store = Nap(), set(threading.enumerate()), store_in(s3)
    s3.intercept = lambda request: nap() if request.method == "POST" and "uploadId" in request.query else None
    with pytest.raises(StorageError, match="no answer"):
        dataclasses.replace(store, timeout_s=1.5).overwrite("list", b"old list")
    store.overwrite("list", newer) if newer else store.delete("list")
    nap.wake(join=False)
    await_tries(before)
    assert not s3.uploads and s3.objects.get("run/list") == newer


def test_a_deletion_that_wakes_late_stops(in_place, monkeypatch):
    in_place.write("file", b"partial")
    nap = napping_in(monkeypatch, "get_file_info")
    with pytest.raises(StorageError, match="no answer"):
        hasty(in_place).delete("file")
    in_place.write_stream("file", lambda: HALVES)
    nap.wake()
    assert_whole(in_place)


def test_a_save_is_not_uploaded_again_under_a_deletion_that_is_still_asleep(in_place, monkeypatch):
    def upload():
        catalog.mark(in_place, catalog.UPLOADING, NEWEST)
        in_place.write(f"{NEWEST}/file", b"whole")

    in_place.write(f"{NEWEST}/file", b"part")
    nap = napping_in(monkeypatch, "delete_dir")
    with pytest.raises(StorageError, match="no answer"):
        hasty(in_place).delete(NEWEST)
    finishes(uploading := in_background(upload), 0.3)
    nap.wake()
    uploading.result()
    assert in_place.files(NEWEST) == {"file": 5}


def test_a_driver_that_is_fenced_off_during_an_upload_publishes_nothing(store):
    taken_over, calls = [], []

    def fence():
        if taken_over:
            calls.append(1)
            raise ResilienceError("Another driver holds the run")

    def produce():
        yield from HALVES
        taken_over.append(True)

    store.write("kept", b"")
    fenced = dataclasses.replace(store, fence=fence)
    for operation in (
        lambda: fenced.write_stream("file", produce),
        lambda: fenced.overwrite("kept", b"other"),
        lambda: fenced.delete("kept"),
        lambda: fenced.check_access(""),
    ):
        with pytest.raises(ResilienceError, match="Another driver"):
            operation()
    gc.collect()
    assert len(calls) == 4 and store.files("") == {"kept": 0}


def test_a_local_disk_that_hangs_is_not_blamed_on_the_store(in_place):
    calls = []

    def hang(*_):
        calls.append(1)
        time.sleep(1.3)
        raise CheckpointError("local_dir does not answer")

    in_place.write("file", b"data")
    store = hasty(in_place)
    both = [in_background(store.write_stream, "other", hang), in_background(store.read_stream, "file", hang, 4)]
    assert [type(each.exception()) for each in both] == [CheckpointError] * 2 and len(calls) == 2


def test_an_upload_that_lost_a_part_keeps_no_connection_open(s3):
    def is_a_part(request):
        return request.method == "PUT"

    def connections():
        gc.collect()
        peers = (each.raddr for each in psutil.Process().net_connections() if each.raddr)
        return sum(f"{peer.ip}:{peer.port}" == s3.endpoint for peer in peers)

    def produce():
        tries.append(len(s3.objects["run/file"]))
        return [bytes(10 * MIB)] * (pyarrow.io_thread_count() + 1) if len(tries) == 1 else HALVES

    tries, s3.objects["run/file"] = [], b"old"
    with answering(s3, is_a_part, s3.error(400, "OperationAborted"), times=1):
        store_in(s3).write_stream("file", produce)  # Each upload of a run has a client of its own.
    assert tries == [3, 3]
    assert_whole(store_in(s3))
    wait_until(lambda: not connections(), 10)


def test_a_store_that_hangs_after_its_source_has_failed_still_has_a_deadline(tmp_path, monkeypatch):
    def produce():
        yield b"half"
        raise DamagedCheckpointError("the local copy is bad")

    nap = Nap()
    monkeypatch.setattr(os, "unlink", lambda *_: nap())
    writing = in_background(Store(pyarrow.fs.LocalFileSystem(), str(tmp_path), 3).write_stream, "file", produce)
    has_ended = finishes(writing, 20)
    nap.wake()
    assert has_ended and isinstance(writing.exception(), ResilienceError)
