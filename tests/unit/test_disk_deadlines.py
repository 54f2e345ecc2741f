"""A disk that stands still is named. One that is slow, or a block that does other work, is left alone."""

import os
import queue
import threading
import time
from pathlib import Path

import pytest

from ray_resilience.checkpoint.format.manifest import FileEntry
from ray_resilience.checkpoint.node import deadline
from ray_resilience.checkpoint.node.disk import Disk
from ray_resilience.errors import DiskTimeoutError

TIMEOUT_S = 0.4


@pytest.fixture
def disk(tmp_path):
    Disk(tmp_path).files_of("save").mkdir(parents=True)
    return Disk(tmp_path)


@pytest.fixture
def stalls(disk):
    found = queue.Queue()
    found.monitor = deadline.Monitor(disk.root, TIMEOUT_S, found.put)
    yield found
    found.monitor.stop()


@pytest.mark.parametrize(
    ("stuck", "job"),
    [
        ("save/checkpoint/weights", lambda disk: disk.verify("save", FileEntry("weights", 1, None))),
        ("save/manifest.json", Disk.survey),
        ("save/receipt-0.json", Disk.survey),
        (".attempts.json", lambda disk: disk.require_no_successor(1)),
    ],
)
def test_a_job_that_is_stuck_on_the_disk_fails_and_names_it(disk, stuck, job):
    os.mkfifo(disk.root / stuck)
    with pytest.raises(DiskTimeoutError, match=f"has not answered for 0.4 s .{disk.root}"):
        deadline.run(disk.root, TIMEOUT_S, job, disk)
    assert deadline.run(disk.root, TIMEOUT_S, time.sleep, 2 * TIMEOUT_S) is None, "a later job took the blame"


def test_a_job_that_waits_for_the_store_does_not_blame_the_disk(disk):
    def slow_download():
        yield b"a"
        time.sleep(2 * TIMEOUT_S)
        yield b"b"

    deadline.run(disk.root, TIMEOUT_S, disk.put, disk.root / "file", slow_download())
    assert (disk.root / "file").read_bytes() == b"ab"


def test_a_slow_write_and_a_block_that_pauses_are_left_alone(disk, stalls):
    folder = disk.files_of("save")
    with stalls.monitor.writing(folder, only_writes=True), open(folder / "file", "wb", buffering=0) as file:
        for _ in range(80):
            file.write(b"x")
            time.sleep(TIMEOUT_S / 40)
    with stalls.monitor.writing(folder, only_writes=False):
        time.sleep(2 * TIMEOUT_S)
    assert stalls.empty()


def test_a_write_that_stands_still_is_reported(disk, stalls):
    with stalls.monitor.writing(disk.files_of("save"), only_writes=True):
        assert str(disk.files_of("save")) in str(stalls.get(timeout=30))


def test_a_dead_disk_is_reported_whoever_is_stuck_on_it(disk, stalls, monkeypatch):
    revived = threading.Event()
    monkeypatch.setattr(Path, "write_bytes", lambda *_: revived.wait())
    assert str(disk.root) in str(stalls.get(timeout=30))
    revived.set()
