import random
import threading
import time

import fsspec
import pyarrow.fs
import pytest

from ray_resilience.errors import DeletionRefusedError, StorageError
from ray_resilience.storage import Store
from ray_resilience.storage.retry import retry
from ray_resilience.threads import in_background
from testbed.cluster import wait_until
from testbed.stores import FaultyStore


@pytest.fixture
def faulty(tmp_path):
    return FaultyStore(tmp_path / "control")


@pytest.mark.parametrize("kind", ["local", "subtree", "fsspec", "no rename"])
def test_files_round_trip_on_any_file_system(kind, tmp_path, faulty):
    filesystem, root = {
        "local": (pyarrow.fs.LocalFileSystem(), f"{tmp_path}/run"),
        "subtree": (pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem()), "run"),
        "fsspec": (
            pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(fsspec.filesystem("memory"))),
            f"{tmp_path.name}/run",
        ),
        "no rename": (faulty.filesystem, f"{tmp_path}/run"),
    }[kind]
    store = Store(filesystem, root, 2)
    assert store.files("a") == {}
    store.write("a/run/a/data.gz", b"not really gzip")
    store.write_stream("a/big", lambda: [bytes(3 << 20)] * 3)
    assert store.files("a") == {"run/a/data.gz": 15, "big": 9 << 20}
    assert store.folders() == ["a"]
    assert store.read("a/run/a/data.gz", 100) == b"not really gzip" and len(store.read("a/big", 5 << 20)) == 5 << 20
    store.delete("a")
    store.delete("a")
    with pytest.raises(FileNotFoundError):
        store.read("a/big", 1)


def test_an_outage_is_outlasted_until_the_deadline(tmp_path, faulty):
    faulty.go_down(60)
    write = in_background(Store(faulty.filesystem, str(tmp_path), 20).write, "file", b"data")
    wait_until(lambda: faulty.events("refused"))
    faulty.go_down(0)
    write.result()
    assert (tmp_path / "file").read_bytes() == b"data"
    faulty.go_down(60)
    with pytest.raises(StorageError, match=r"write .*file within storage_timeout_s=0.3 .*Connection reset"):
        Store(faulty.filesystem, str(tmp_path), 0.3).write("file", b"data")


def test_a_write_that_hangs_fails_at_the_deadline_and_is_never_raced(tmp_path, faulty):
    faulty.arm("hang", "file", seconds=30)
    with pytest.raises(StorageError, match="no answer"):
        Store(faulty.filesystem, str(tmp_path), 0.5).write("file", b"data")
    assert len(faulty.events("write")) == 1


def test_a_read_that_hangs_is_tried_again():
    tries, never = [], threading.Event()
    assert retry(lambda _: tries.append(1) or (len(tries) > 1 or never.wait(20)), "read", 1.5, "timeout") is True
    assert len(tries) == 2


def test_a_try_that_is_catching_up_is_not_late_but_endless_failing_at_one_place_is():
    tries = []

    def slow_upload(this, failures):
        tries.append(1)
        for done in range(1, 7):
            time.sleep(0.1)
            this.moved(1)
            if done == 5 and len(tries) <= failures:
                raise ConnectionResetError

    retry(lambda this: slow_upload(this, failures=2), "write", 0.45, "timeout", overtake=False)
    assert len(tries) == 3
    with pytest.raises(StorageError):
        retry(lambda this: slow_upload(this, failures=99), "write", 0.45, "timeout", overtake=False)


def test_a_vanished_mount_is_an_outage_and_not_a_lost_file(tmp_path):
    store = Store(pyarrow.fs.LocalFileSystem(), f"{tmp_path}/mount/run", 1.5, anchor="marker")
    for operation in (lambda: store.read("file", 1), lambda: store.write("file", b""), store.folders):
        with pytest.raises(StorageError, match="still mounted"):
            operation()
    assert not (tmp_path / "mount").exists()
    with pytest.raises(StorageError, match="every node shares"):
        store.check_access("")


def test_only_what_retrying_cannot_cure_fails_at_the_start(tmp_path, faulty, monkeypatch):
    def refuse(*_):
        raise PermissionError("Permission denied")

    store = Store(faulty.filesystem, str(tmp_path), 600)
    store.write("file", b"")
    faulty.go_down(60)
    store.check_access("")
    faulty.go_down(0)
    monkeypatch.setattr(FaultyStore, "open_output_stream", refuse)
    monkeypatch.setattr(FaultyStore, "delete_file", refuse)
    with pytest.raises(StorageError, match="credentials"):
        store.check_access("")
    with pytest.raises(DeletionRefusedError):
        store.delete("file")


def test_retries_leave_the_training_loops_random_numbers_alone(tmp_path, faulty):
    before = random.getstate()
    faulty.arm("reset", "file")
    Store(faulty.filesystem, str(tmp_path), 10).write("file", b"content")
    assert faulty.events("reset") and random.getstate() == before
