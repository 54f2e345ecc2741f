"""The loader inside real Ray workers, on a node whose /dev/shm has 64 MB."""

import ctypes
import os
import shutil
import signal
import sys

import psutil
import pytest
import ray
import ray.train.torch
import torch
from torch.utils import data

from ray_resilience import DataLoader, protect_loader
from ray_resilience.errors import LoaderError
from testbed.cluster import can_mount, has_ended, wait_until
from testbed.jobs import Job

needs_mounts = pytest.mark.skipif(not can_mount(), reason="a small /dev/shm needs a mount")
SAMPLE = 12_000_000  # Floats: two samples make a batch of 96 MB.


@pytest.fixture(scope="module")
def small(running_cluster):
    with running_cluster.only({"cpus": 2, "shm_size": "64m" if can_mount() else None}):
        yield running_cluster


def large_samples(length, floats=SAMPLE):
    class Large(data.Dataset):
        def __len__(self):
            return length

        def __getitem__(self, index):
            return torch.full((floats,), float(index))

    return Large()


def indices_in(batches):
    found = []
    for batch in batches:
        assert torch.equal(batch.amin(dim=1), batch.amax(dim=1))
        found += batch[:, 0].int().tolist()
    return found


@needs_mounts
def test_batches_larger_than_dev_shm_through_every_wrapper(small, tmp_path, run_log):
    job = Job(small, tmp_path)
    journal = job.journal

    def train():
        import accelerate
        import transformers
        from torchdata.stateful_dataloader import StatefulDataLoader

        from ray_resilience.huggingface import prepare_trainer

        rank, dataset, options = torch.distributed.get_rank(), large_samples(8), {"batch_size": 2, "num_workers": 1}
        assert shutil.disk_usage("/dev/shm").total == 64 << 20
        with pytest.raises(RuntimeError, match=r"No space left|unable to allocate shared memory"):  # By release.
            next(iter(data.DataLoader(dataset, **options)))

        assert indices_in(DataLoader(dataset, **options)) == list(range(8))
        assert indices_in(DataLoader(dataset, collate_fn=lambda rows: torch.stack(rows), **options)) == list(range(8))
        by_ray = protect_loader(ray.train.torch.prepare_data_loader(DataLoader(dataset, **options)))
        assert indices_in(by_ray) == list(range(rank, 8, 2))

        by_accelerate = protect_loader(accelerate.Accelerator(cpu=True).prepare(data.DataLoader(dataset, **options)))
        mine = [index + 2 * rank for index in (0, 1, 4, 5)]
        assert indices_in(by_accelerate) == mine
        assert indices_in(accelerate.skip_first_batches(by_accelerate, 1)) == mine[2:]

        first, resumed = (protect_loader(StatefulDataLoader(dataset, **options)) for _ in range(2))
        next(iter(first))
        resumed.load_state_dict(first.state_dict())
        assert indices_in(resumed) == list(range(2, 8))

        class Model(torch.nn.Linear):
            def forward(self, rows):
                journal.add("trained", indices=indices_in([rows]))
                return {"loss": super().forward(rows[:, :1]).sum()}

        class InOrder(transformers.Trainer):
            def _get_train_sampler(self, *_):
                return data.SequentialSampler(dataset)

        def trainer():
            settings = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "dataloader_num_workers": 1}
            args = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to="none", **settings)
            collate = lambda rows: {"rows": torch.stack(rows)}  # noqa: E731
            return prepare_trainer(InOrder(Model(1, 1), args, collate, dataset))

        trainer().train()
        from ray_resilience import Checkpointer

        Checkpointer().wait()
        trainer().train(resume_from_checkpoint=str(next(tmp_path.glob("storage/run/checkpoint_000001_*"))))

    job.fit(train)
    assert sorted(journal.values("trained", "indices")) == [[0, 1], [2, 3], [4, 5], [4, 5], [6, 7], [6, 7]]
    warnings = [line for line in run_log() if line.startswith("/dev/shm has 64 MiB")]
    assert len(warnings) == 2, "once per rank"
    assert all(part in warnings[0] for part in ("need about 732 MiB", "--shm-size=2g", "emptyDir"))


@needs_mounts
def test_dev_shm_fills_up_in_mid_epoch(small):
    @ray.remote
    def load():
        batches = iter(DataLoader(large_samples(40, 250_000), batch_size=2, num_workers=2))
        early = [next(batches) for _ in range(3)]
        used = shutil.disk_usage("/dev/shm").used
        with open("/dev/shm/filler", "wb", buffering=0) as filler, pytest.raises(OSError, match="No space"):
            os.unlink("/dev/shm/filler")
            while True:
                filler.write(bytes(1 << 20))
                if not shutil.disk_usage("/dev/shm").free:
                    later = [*batches, *DataLoader(large_samples(2, 250_000), batch_size=2, num_workers=1)]
                    found = indices_in([*early, *later])
                    filler.write(bytes(64 << 20))
                    filler.write(bytes(1))
        return used, found

    used, found = ray.get(load.remote())
    assert used >= 6_000_000, "shared memory is used while there is room"
    assert found == [*range(40), 0, 1]


def test_deaths_are_explained_and_a_fatal_module_is_named(small, tmp_path, run_log):
    job = Job(small, tmp_path)
    journal = job.journal
    (tmp_path / "fatal_module.py").write_text("import ctypes; ctypes.string_at(0)")
    (tmp_path / "fatal_at_fork.py").write_text("import os; os.register_at_fork(before=os.abort)")

    def dying(how):
        class Dying(data.Dataset):
            def __len__(self):
                return 20

            def __getitem__(self, index):
                if index == 7:
                    print("about to read sample seven", file=sys.stderr)
                    how()
                return index

        return DataLoader(Dying(), batch_size=2, num_workers=2)

    def train():
        sys.path.append(str(tmp_path))
        assert len(list(DataLoader(range(5), num_workers=1, preload=["fatal_module", "json", "fatal_at_fork"]))) == 5
        for how in (lambda: os._exit(1), lambda: os.kill(os.getpid(), signal.SIGKILL)):
            with pytest.raises(LoaderError) as failure:
                list(dying(how))
            journal.add("deaths", text=str(failure.value))
        list(dying(lambda: ctypes.string_at(0)))

    with pytest.raises(ray.train.WorkerGroupError) as failure:
        job.fit(train, workers=1)
    exited, killed, crashed = [*journal.values("deaths", "text"), str(failure.value)]
    for text in (exited, killed, crashed):
        assert "DataLoader worker 1 of rank 0 on" in text and "samples [6, 7]" in text
    assert "exited with code 1" in exited and "about to read sample seven" in exited
    assert "killed by SIGKILL" in killed and "no kill for memory" in killed
    assert "killed by SIGSEGV" in crashed and "in __getitem__" in crashed
    for module in ("fatal_module", "fatal_at_fork"):
        assert any(f"without preloading {module}: it killed" in line for line in run_log())


def test_a_dataset_calls_ray_and_nothing_outlives_a_killed_actor(small):
    @ray.remote(num_cpus=0)
    class Squares:
        def of(self, number):
            return number * number

    class Remote(data.Dataset):
        def __init__(self, squares):
            self.squares, self.offset = squares, ray.put(100)

        def __len__(self):
            return 6

        def __getitem__(self, index):
            by_name = ray.get(ray.get_actor("squares").of.remote(1))
            return torch.full((100_000,), ray.get(self.squares.of.remote(index)) + ray.get(self.offset) + by_name)

    @ray.remote
    class Learner:
        def load(self, squares):
            loader = DataLoader(Remote(squares), batch_size=3, num_workers=1, persistent_workers=True)
            self.batches = [*loader]
            self.unfinished = iter(loader)
            return indices_in(self.batches), os.getpid()

        def shared_memory(self):
            return os.listdir("/dev/shm"), shutil.disk_usage("/dev/shm").used

    squares, learner, witness = Squares.options(name="squares").remote(), Learner.remote(), Learner.remote()
    before = ray.get(witness.shared_memory.remote())
    values, pid = ray.get(learner.load.remote(squares))
    assert values == [101 + index * index for index in range(6)]
    children = psutil.Process(pid).children(recursive=True)
    assert len(children) == 2
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: all(has_ended(child.pid) for child in children), 20)
    if can_mount():
        # A process shows as a zombie before its last thread has given the memory back.
        wait_until(lambda: ray.get(witness.shared_memory.remote()) == before, 5)
