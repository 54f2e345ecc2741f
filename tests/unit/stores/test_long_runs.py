"""A long run's event log stays a few files, and the commands wait as long as they are told.

tests/fixtures/record-1 and record-2 are event logs of those format versions. Never regenerate them.
"""

import json
import shutil
import threading

import pyarrow.fs
import pytest

from ray_resilience.events.cli import reader
from ray_resilience.events.controller.writer import Writer
from ray_resilience.storage import Store
from ray_resilience.threads import in_background
from testbed.cluster import wait_until
from testbed.stores import FaultyStore
from tests.unit.stores.support import FIXTURE, Nap, answering, command, meeting_of


class Watched(FaultyStore):
    def __init__(self, control, may_delete=True):
        super().__init__(control)
        self.may_delete, self.opened = may_delete, threading.Semaphore(0)

    def open_output_stream(self, path, metadata):
        self.opened.release()
        return super().open_output_stream(path, metadata)

    def delete_file(self, path):
        if not self.may_delete:
            raise PermissionError("Permission denied")
        super().delete_file(path)


def log_batches(watched, run, count, text=""):
    writer = Writer(Store(watched.filesystem, str(run), 5))
    for step in range(count):
        writer.add({"kind": "stall", "step": step, "text": text})  # An incident is written at once.
        assert watched.opened.acquire(timeout=20)
    writer.close(20)


def steps_in(run, filesystem=None):
    log = reader.read(Store(filesystem or pyarrow.fs.LocalFileSystem(), str(run), 5))
    return [event["step"] for launch in log.launches for event in launch], log.unreadable


@pytest.mark.parametrize("may_delete", [True, False])
def test_five_hours_of_batches_are_read_from_a_few_files(tmp_path, may_delete):
    log_batches(watched := Watched(tmp_path / "control", may_delete), tmp_path / "run", 300)
    assert steps_in(tmp_path / "run", watched.filesystem) == (list(range(300)), [])
    assert len(watched.events("read")) <= 30
    if may_delete:
        wait_until(lambda: len(list((tmp_path / "run").rglob("*.json"))) <= 30, 20)


def test_no_file_grows_without_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("ray_resilience.events.controller.writer.FULL_BYTES", 8 << 10)
    log_batches(watched := Watched(tmp_path / "control"), tmp_path / "run", 20, text="." * (1 << 10))
    assert steps_in(tmp_path / "run", watched.filesystem) == (list(range(20)), [])
    assert max(path.stat().st_size for path in (tmp_path / "run").rglob("*-*.json")) < 10 << 10


def test_a_merged_file_that_is_torn_loses_only_its_own_batch(tmp_path):
    log_batches(Watched(tmp_path / "control", may_delete=False), tmp_path / "run", 33)
    (merged,) = (tmp_path / "run").rglob("000000-000030.json")
    merged.write_bytes(merged.read_bytes()[:100])
    assert steps_in(tmp_path / "run") == ([*range(30), 31, 32], [f"{merged.parent.name}/{merged.name}"])


def test_files_that_are_merged_while_they_are_read_are_neither_missed_nor_counted_twice(tmp_path):
    class Merging(FaultyStore):
        def get_file_info_selector(self, selector):
            listed = super().get_file_info_selector(selector)
            if (tmp_path / "aside").exists():
                (tmp_path / "aside").rename(merged)
                (merged.parent / "000007.json").unlink()
            return listed

    log_batches(Watched(tmp_path / "control", may_delete=False), tmp_path / "run", 31)
    (merged,) = (tmp_path / "run").rglob("000000-000030.json")
    merged.rename(tmp_path / "aside")
    assert steps_in(tmp_path / "run", Merging(tmp_path / "control").filesystem) == (list(range(31)), [])
    assert merged.exists()


@pytest.mark.parametrize(("version", "stalls"), [(1, 3), (2, 32)])
def test_every_format_of_the_event_log_opens(tmp_path, version, stalls):
    run = shutil.copytree(FIXTURE.with_name(f"record-{version}"), tmp_path / "run")
    summary = json.loads(command("report", run, "--json").stdout)
    assert (summary["outcome"], len(summary["incidents"]), summary["unreadable_files"]) == ("finished", stalls, [])


def test_a_log_of_one_file_a_minute_is_read_many_files_at_a_time(s3):
    for minute in range(300):
        event = {"kind": "save", "attempt": 1, "rank": 0, "name": str(minute), "time": 1e9 + 60 * minute}
        content = json.dumps({"format_version": 1, "events": [event]})
        s3.objects[f"run/resilience/record/1/{minute:06d}.json"] = content.encode()
    with answering(s3, lambda request: request.path.endswith(".json"), meeting_of(128), times=128):
        assert json.loads(command("report", s3.uri("run"), "--json").stdout)["saves"] == 300
    assert s3.most_at_once["HEAD"] == 128


def test_merging_such_a_log_leaves_a_few_files_to_read_and_the_same_report(tmp_path):
    folder = tmp_path / "run" / "resilience" / "record" / "1"
    folder.mkdir(parents=True)
    for minute in range(1100):
        event = {"kind": "stall", "attempt": 1, "step": minute, "time": 1e9 + 60 * minute}
        content = json.dumps({"format_version": 1, "events": [event]})
        (folder / f"{minute:06d}.json").write_text("damaged" if minute == 500 else content)
    before = command("report", tmp_path / "run", "--json")
    assert "--merge" in before.stderr
    assert command("report", tmp_path / "run", "--json", "--merge").stdout == before.stdout
    assert command("report", tmp_path / "run", "--json").output == before.stdout
    faulty = FaultyStore(tmp_path / "control")
    assert steps_in(tmp_path / "run", faulty.filesystem) == ([*range(500), *range(501, 1100)], ["1/000500.json"])
    assert len(faulty.events("read")) == 3


def test_a_slow_listing_still_counts_after_another_has_been_started(tmp_path):
    class Slow(FaultyStore):
        def get_file_info_selector(self, selector):
            naps.append(nap := Nap())
            nap()
            return super().get_file_info_selector(selector)

    naps = []
    listing = in_background(Store(Slow(tmp_path / "control").filesystem, str(tmp_path), 3).folders)
    wait_until(lambda: len(naps) > 1, 20)
    naps[0].wake()
    assert listing.result() == ["control"]
    naps[1].wake()


@pytest.mark.parametrize(
    ("words", "hangs"), [("checkpoints list", "opening"), ("checkpoints verify", "listing"), ("report", "listing")]
)
def test_a_command_gives_up_at_its_timeout(s3, words, hangs):
    def intercept(request):
        if hangs == "opening" or ("prefix" in request.query and request.query.get("max-keys") != "1"):
            naps.append(nap := Nap())
            nap()

    naps, s3.intercept = [], intercept
    s3.copy_in(FIXTURE, "run")
    result = command(*words.split(), s3.uri("run"), "--timeout", 1.5)
    s3.intercept = lambda _: None
    for nap in naps:
        nap.wake(join=False)
    assert naps and result.exit_code == 2 and "no answer" in result.output and "--timeout" in result.output


def test_doctor_gives_up_at_its_timeout(s3):
    nap = Nap()
    s3.intercept = lambda _: nap()
    result = command("doctor", "--storage", s3.uri("run"), "--timeout", 0.3)
    nap.wake(join=False)
    assert result.exit_code == 1 and "no answer for 0.3 s" in result.output


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf"])
def test_a_timeout_must_be_one(tmp_path, value):
    result = command("report", tmp_path, f"--timeout={value}")
    assert result.exit_code == 2 and "above 0" in result.output
