"""A real run on Arrow's GCS client."""

from ray.train import CheckpointConfig

from ray_resilience.checkpoint.format import audit
from ray_resilience.storage import Store
from testbed import plain
from testbed.emulators import BUCKET, GcsEmulator
from testbed.jobs import Job


def test_new_drivers_resume_from_gcs_and_from_a_copy_without_markers(cluster, weights, tmp_path):
    job = Job(cluster, tmp_path)
    journal = job.journal

    def fit(name, steps):
        run = {"name": name, "storage_path": BUCKET, "storage_filesystem": gcs.filesystem}
        result = job.fit(lambda: plain.train(journal, steps), run={**run, "checkpoint_config": CheckpointConfig(1)})
        assert not job.local_files()  # So the next driver has only the bucket.
        return result

    with GcsEmulator() as gcs:
        fit("run", 2)
        fit("run", 4)
        gcs.objects = {key.replace("run/", "copy/", 1): data for key, data in gcs.objects.items() if key[-1] != "/"}
        result = fit("copy", 6)
        assert journal.values("starts", "step") == [None, None, 2, 2, 4, 4]
        assert journal.values("ends", "digest") == [weights[step] for step in (2, 2, 4, 4, 6, 6)]
        auditor = audit.Audit(store := Store(gcs.filesystem, f"{BUCKET}/copy", 30))
        auditor.verify(lambda _: None)
        assert [(each.manifest.step, each.status) for each in auditor.findings] == [(5, "verified"), (6, "verified")]
        assert store.folders() == [*(each.name for each in auditor.findings), "resilience"]
        result.checkpoint.to_directory(tmp_path / "downloaded")
        assert (tmp_path / "downloaded" / "checkpoint" / ".metadata").exists()
