import json

import pytest
import torch
from ray.train import CheckpointConfig

from testbed import plain
from testbed.cluster import Cluster
from testbed.jobs import Job
from testbed.stores import FaultyStore


@pytest.fixture(scope="package")
def running_cluster():
    with Cluster(nodes=0, forked_workers=True) as cluster, pytest.MonkeyPatch.context() as patch:
        # Each saves seconds per attempt. The tests of hangs and of preemption put Ray's defaults back.
        patch.setenv("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.3")
        patch.setenv("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    running_cluster.reset(nodes=2)
    return running_cluster


@pytest.fixture
def job(cluster, tmp_path):
    """A job on two nodes of one CPU each, with a store whose faults the test controls."""
    return Job(cluster, tmp_path, FaultyStore(tmp_path / "control"))


@pytest.fixture
def bare_job(running_cluster, tmp_path):
    """A job on a plain folder, for a test that brings its own nodes."""
    return Job(running_cluster, tmp_path)


@pytest.fixture
def run_log(running_cluster):
    """Returns what the controllers and workers have logged since the test began."""

    def lines():
        paths = running_cluster.scratch.glob("*/session_2*/logs/train/ray-train-sys-*.log")
        return {line for path in paths for line in path.read_text().splitlines()}

    before = lines()
    return lambda: [json.loads(line)["message"] for line in lines() - before]


@pytest.fixture(scope="package")
def weights(running_cluster, tmp_path_factory):
    """The plain loop's weights by step, from an uninterrupted run that never saves."""
    running_cluster.reset(nodes=2)
    steps = range(1, 41)

    def train():
        state = plain.new_state(torch.distributed.get_rank())
        digests = [(plain.take_step(state), plain.digest(state["model"].parameters()))[1] for _ in steps]
        if torch.distributed.get_rank() == 0:
            journal.add("weights", digests=digests)

    job = Job(running_cluster, tmp_path_factory.mktemp("weights"))
    journal = job.journal
    job.fit(train)
    weights = dict(zip(steps, journal.values("weights", "digests")[0], strict=True))
    assert len(set(weights.values())) == len(steps)
    return weights


@pytest.fixture(scope="package")
def reference(running_cluster, tmp_path_factory):
    """Each mode's weights by step, from uninterrupted trainings that one function runs in turn."""
    from testbed import finetuning

    running_cluster.reset(nodes=2)
    job = Job(running_cluster, tmp_path_factory.mktemp("reference"))
    journal = job.journal

    def train():
        for mode in finetuning.MODES:
            finetuning.finetune(journal, finetuning.Recipe(mode, label=mode))

    job.fit(train, run={"checkpoint_config": CheckpointConfig(num_to_keep=1)})
    return {mode: finetuning.weights_by_step(journal, mode) for mode in finetuning.MODES}, journal
