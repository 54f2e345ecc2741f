"""Checkpointer.save and restore through faults of the store, the disks and the processes."""

import os
import re
import threading
import time
from pathlib import Path

import pytest
import ray.train
import torch
from ray.train import CheckpointConfig

from ray_resilience.checkpoint.format import audit
from ray_resilience.errors import CheckpointError, StorageError
from ray_resilience.storage import Store
from testbed import plain, s3
from testbed.cluster import can_mount, wait_until
from testbed.jobs import Job

LAST = 40


def rank():
    return torch.distributed.get_rank()


def assert_right_weights(journal, weights, last):
    assert all(entry["digest"] == weights[entry["step"]] for entry in journal.entries("steps"))
    assert journal.values("ends", "digest")[-2:] == [weights[last]] * 2


def assert_store_is_tidy(filesystem, root):
    store = Store(filesystem, str(root), 10)
    auditor = audit.Audit(store)
    auditor.verify(lambda _: None)
    assert {finding.status for finding in auditor.findings} == {audit.VERIFIED}
    assert store.files("resilience/uploading") == {}


def test_training_goes_on_through_outages_and_a_hang_with_bounded_disks(job, weights, run_log):
    journal, store, most_on_a_disk = job.journal, job.store, [0]
    store.arm("down", r"_000001_.*manifest", seconds=30)  # Between the manifest and the registration with Ray.
    store.arm("hang", r"_0000[34]\d_.*distcp", seconds=4)

    def after_save(step, _):
        time.sleep(0.7)
        if step in (10, 20):
            ray.train.report({"own": step})
            journal.add("reports", store_is_down=time.time() < float((store.control / "down").read_text()))

    def watch_disks():
        for node in job.cluster.nodes:
            most_on_a_disk[0] = max(most_on_a_disk[0], len(list(node.disk.glob("local/*/*/checkpoint_*"))))

    best_loss = {"checkpoint_config": CheckpointConfig(1, "loss", "min")}
    result = job.fit(lambda: plain.train(journal, LAST, after_save), meanwhile=watch_disks, run=best_loss)

    assert store.events("down") and store.events("refused") and store.events("hang")
    assert journal.values("reports", "store_is_down") == [True] * 4
    assert_right_weights(journal, weights, LAST)
    assert result.metrics["step"] == LAST
    assert 3 < most_on_a_disk[0] <= 6  # Five, and the best.
    assert sum("is superseded" in line for line in run_log()) > 15
    assert any("Connection reset" in line and "Retrying" in line for line in run_log())
    assert_store_is_tidy(store.filesystem, job.run_folder)
    assert job.local_files() == []


def test_kills_during_the_local_write_the_upload_and_the_manifest(job, weights):
    journal, store = job.journal, job.store
    store.arm("kill", r"_000005_.*distcp")

    def after_save(step, checkpointer):
        checkpointer.wait()
        if step == 2 and rank() == 1 and not journal.fired("local write"):
            real_save = torch.serialization._save

            def save_and_die(*args, **kwargs):
                real_save(*args, **kwargs)
                assert threading.current_thread().name == "ray-resilience"
                journal.crash_once("local write")

            torch.serialization._save = save_and_die
        if step == 6 and journal.first_time("arm"):
            store.arm("kill", r"_000007_.*manifest")

    def train():
        read_stream = Store.read_stream

        def download(self, path, *args, **kwargs):
            journal.add("downloads", path=path)
            return read_stream(self, path, *args, **kwargs)

        Store.read_stream = download
        plain.train(journal, 9, after_save)

    with pytest.raises(ray.exceptions.RayActorError):  # The manifest's writer is the controller itself.
        job.fit(train, max_failures=2)
    assert journal.fired("local write") and len(store.events("kill")) == 2
    os.truncate(job.run_folder / "checkpoint_manager_snapshot.json", 50)  # As if the kill had struck there too.
    assert len(job.fit(train).best_checkpoints) == 9

    # Steps 5 and 7 were whole on the nodes, so neither is repeated and nothing is downloaded.
    assert journal.values("starts", "step") == [None, None, 2, 2, 5, 5, 7, 7]
    assert not [path for path in journal.values("downloads", "path") if "/checkpoint/" in path]
    # Without rename, an upload that is repeated reads what is there, so as not to write over a file that is right.
    assert all(re.search("_00000[57]_", read) for read in store.events("read") if "/checkpoint/" in read)
    assert_right_weights(journal, weights, 9)
    assert job.stored_steps() == list(range(1, 10))
    assert_store_is_tidy(store.filesystem, job.run_folder)
    assert job.local_files() == []


def test_an_outage_past_the_deadline_keeps_local_copies_and_damage_falls_back(job, weights, run_log):
    journal, store = job.journal, job.store

    def after_save(step, checkpointer):
        if step == 2:
            checkpointer.wait()
            torch.distributed.barrier()
            if journal.first_time("outage"):
                store.go_down(600)

    def train():
        plain.train(journal, 4, after_save)

    with pytest.raises(ray.train.WorkerGroupError, match=r"storage_timeout_s=6 .*stay in .* on each node") as failure:
        job.fit(train, storage_timeout_s=6)
    assert all(isinstance(error, StorageError) for error in failure.value.worker_failures.values())
    store.go_down(0)
    assert job.fit(lambda: plain.train(journal, 5)).metrics["step"] == 5
    assert journal.values("starts", "step") == [None, None, 4, 4]

    def largest_file(step):
        return max(job.run_folder.glob(f"checkpoint_{step:06d}_*/checkpoint/*.distcp"), key=os.path.getsize)

    flipped = bytearray(largest_file(5).read_bytes())
    flipped[-1000] ^= 1
    largest_file(5).write_bytes(flipped)
    os.truncate(largest_file(4), 100)
    largest_file(3).unlink()
    job.fit(lambda: plain.train(journal, 6))

    assert journal.values("starts", "step")[-2:] == [2, 2]
    assert_right_weights(journal, weights, 6)
    warnings = " ".join(line for line in run_log() if "Falling back" in line)
    assert all(cause in warnings for cause in ("does not match its checksum", "has 100 bytes", "is missing"))


@pytest.mark.skipif(not can_mount(), reason="a small disk needs a mount")
def test_a_full_disk_is_named_and_the_retry_goes_on(bare_job, weights):
    journal = bare_job.journal

    def after_save(step, checkpointer):
        checkpointer.wait()
        if step == 2 and "SMALL" in os.environ and journal.first_time("fill"):
            # The first copy is removed in the background, which would make room again.
            wait_until(lambda: not list(Path(os.environ["NODE_DISK"]).glob("local/*/*/checkpoint_000001_*")))
            free = os.statvfs(os.environ["NODE_DISK"])
            with open(os.path.expandvars("$NODE_DISK/filler"), "wb") as filler:
                filler.write(bytes(free.f_bavail * free.f_frsize - 4096))

    def train():
        try:
            plain.train(journal, 4, after_save)
        except CheckpointError as error:
            journal.add("errors", text=str(error))
            if "SMALL" in os.environ:
                os.unlink(os.path.expandvars("$NODE_DISK/filler"))
            torch.distributed.barrier()
            raise

    with bare_job.cluster.only({"disk_size": "8m", "environment": {"SMALL": "1"}}, {}) as (small, _):
        bare_job.fit(train, max_failures=1)
    first, second = journal.values("errors", "text")
    assert first == second and small.ip in first and "The disk of local_dir is full" in first
    assert journal.values("starts", "step") == [None, None, 2, 2]
    assert_right_weights(journal, weights, 4)


@pytest.mark.skipif(not s3.WEED.exists() and not os.environ.get("CI"), reason="run make s3-server first")
def test_a_real_s3_server_that_restarts_in_mid_upload(cluster, weights, tmp_path, run_log):
    job, server = Job(cluster, tmp_path), s3.S3Server(tmp_path / "s3")
    journal, root = job.journal, f"{s3.BUCKET}/run"
    store = Store(server.filesystem, root, 30)

    def restart_in_mid_upload():
        if journal.entries("steps") and not journal.fired("restart") and store.files("resilience/uploading"):
            server.stop()
            journal.first_time("restart")
            wait_until(lambda: any("Retrying" in line for line in run_log()))
            server.start()
            journal.first_time("restarted")

    def after_save(step, checkpointer):
        if step == 2:
            checkpointer.wait()
            wait_until(lambda: journal.fired("restarted"))
            if rank() == 1:
                journal.lose_node_once()

    server.start()
    try:
        run = {
            "storage_path": s3.BUCKET,
            "storage_filesystem": server.filesystem,
            "checkpoint_config": CheckpointConfig(1),
        }
        result = job.fit(
            lambda: plain.train(journal, 4, after_save, 40 << 20), restart_in_mid_upload, run=run, max_failures=1
        )
        assert journal.fired("restart") and journal.fired("lose")
        assert journal.values("starts", "step") == [None, None, 2, 2]
        assert_right_weights(journal, weights, 4)
        assert result.metrics["step"] == 4
        assert_store_is_tidy(server.filesystem, root)
        assert [finding.manifest.step for finding in audit.Audit(store).findings] == [3, 4]
        with pytest.raises(StorageError, match="bucket or folder exists"):
            Store(server.filesystem, "no_such_bucket/run", 30).check_access("")
    finally:
        server.stop()
