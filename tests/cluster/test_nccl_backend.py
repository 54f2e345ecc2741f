"""With GPUs and no ``backend``, Ray picks NCCL, so its settings are checked. The GPUs here are only logical."""

import pytest


def test_a_bad_export_stops_a_gpu_job_with_the_default_backend_before_any_group_is_made(bare_job, monkeypatch):
    journal = bare_job.journal
    monkeypatch.setenv("NCCL_P2P_LEVEL", "nvl")
    with bare_job.cluster.only({"cpus": 1, "gpus": 1}), pytest.raises(Exception, match="NCCL_P2P_LEVEL='nvl'") as error:
        bare_job.fit(lambda: journal.add("trained"), workers=1, scaling={"use_gpu": True})
    assert "On rank 0 on" in str(error.value) and "Correct the export" in str(error.value)
    assert not journal.entries("trained")
