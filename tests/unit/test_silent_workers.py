"""What can be learned of a worker that no longer answers."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from ray_resilience.hangs import frozen
from ray_resilience.hangs.controller import diagnosis, message
from ray_resilience.hangs.controller.watchdog import StackDumper
from ray_resilience.hangs.status import Frame, RankStatus
from testbed.cluster import wait_until

WORKER = """
import ctypes, dataclasses, json, sys, threading
from ray_resilience.hangs import frozen

def train():
    dumps.mark_training_thread()
    ctypes.PyDLL(None).system(b"echo frozen; read line")
dumps = frozen.StackDumps()
print(json.dumps(dataclasses.asdict(dumps.process)), flush=True)
if sys.argv[1] == "trains":
    threading.Thread(target=train).start()
else:
    print("frozen", flush=True), sys.stdin.read()
"""
SEEN_AT, IS_AT = Frame("train.py", 5, "train"), Frame("train.py", 9, "train")
NEVER_SEEN = RankStatus("silent", still_s=9)
SEEN = RankStatus("silent", still_s=9, stack=[SEEN_AT], user_frame=SEEN_AT)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Dumps are read through /proc.")


@contextlib.contextmanager
def silent_worker(that):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WORKER, that], **pipes) as child:
        try:
            process = frozen.Process(**json.loads(child.stdout.readline()))
            assert child.stdout.readline() == b"frozen\n"
            yield process
        finally:
            child.kill()


@pytest.fixture
def holding_the_gil():
    """A process that froze as soon as its training began, and was never asked anything."""
    with silent_worker(that="trains") as process:
        yield process


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def described(status):
    statuses = [RankStatus(), status]
    return message.describe(diagnosis.diagnose(statuses), statuses, lambda ranks: "rank 1").partition("Likely")[0]


def explained(dumper, status, within_s=30):
    return dumper.explain([RankStatus(), status], [1], within_s)[1]


@on_linux
def test_a_worker_that_froze_before_any_status_gives_its_line(holding_the_gil):
    for _ in range(2):
        condition, stack = holding_the_gil.examine()
        assert "holding the GIL" in condition and stack[0] == Frame("<string>", 7, "train")


@on_linux
def test_a_worker_that_is_still_starting_is_not_said_to_hold_the_gil():
    with silent_worker(that="imports") as process:
        text = described(explained(StackDumper(lambda rank: process.examine()), NEVER_SEEN))
    assert "has not started the training function yet\n    at <string>:13" in text


@on_linux
def test_a_late_dump_is_waited_for(holding_the_gil, monkeypatch):
    monkeypatch.setattr(psutil.Process, "send_signal", lambda it, n: threading.Timer(1, os.kill, (it.pid, n)).start())
    assert holding_the_gil.examine()[1][0].function == "train"


@on_linux
def test_a_stopped_worker_is_called_so_and_can_be_ended(holding_the_gil):
    stop(holding_the_gil.pid)
    assert holding_the_gil.examine() == (f"process {holding_the_gil.pid} is stopped", [])
    holding_the_gil.kill()
    wait_until(lambda: psutil.Process(holding_the_gil.pid).status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("status", "dump", "ending"),
    [
        (NEVER_SEEN, ("", []), "not answering\n"),
        (NEVER_SEEN, ("is stopped", []), "is stopped\n"),
        (SEEN, ("", []), "not answering; last seen\n    at train.py:5 in train\n"),
        (SEEN, ("is stopped", []), "is stopped; last seen\n    at train.py:5 in train\n"),
        (SEEN, ("holds the GIL", [IS_AT]), "holds the GIL\n    at train.py:9 in train\n"),
    ],
)
def test_an_old_line_is_never_shown_as_the_current_one(status, dump, ending):
    assert described(explained(StackDumper(lambda rank: dump), status)).endswith(ending)


def test_a_failed_dump_is_repeated_and_a_good_one_lasts_until_the_rank_answers():
    dumps = [("", []), ("first", []), ("second", [])]
    dumper = StackDumper(lambda rank: dumps.pop(0))
    conditions = [explained(dumper, status).condition for status in (SEEN, SEEN, SEEN, RankStatus(), SEEN)]
    assert conditions == ["", "first", "first", "", "second"]


def test_a_node_that_cannot_be_asked_is_asked_three_times():
    asked = []
    dumper = StackDumper(lambda rank: (asked.append(rank), 1 / 0))
    assert [explained(dumper, SEEN) for _ in range(5)] == [SEEN] * 5 and asked == [1] * 3


def test_a_slow_node_does_not_hold_up_the_statuses():
    answers = threading.Event()
    dumper = StackDumper(lambda rank: (answers.wait(), ("is stopped", []))[1])
    assert explained(dumper, SEEN, within_s=0) == SEEN
    answers.set()
    assert explained(dumper, SEEN).condition == "is stopped"
