"""The loader without Ray. Datasets are local classes, which only cloudpickle can send."""

import collections
import contextlib
import gc
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading

import numpy
import psutil
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from ray_resilience import DataLoader, protect_loader
from ray_resilience.dataloader.ipc import exit_report
from ray_resilience.dataloader.parent import checks, context, launcher
from ray_resilience.dataloader.parent.protect import protect_if_possible
from ray_resilience.errors import ConfigError, LoaderError
from testbed.cluster import has_ended, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")


def dataset_of(get, length=8):
    class Dataset(data.Dataset):
        def __len__(self):
            return length

        def __getitem__(self, index):
            return get(index)

    return Dataset()


def two_epochs(kind, dataset, **options):
    torch.manual_seed(3)
    loader = kind(dataset, num_workers=2, **options)
    return [list(loader), list(loader), torch.rand(1)]


def assert_same_as_torch(dataset, **options):
    ours, theirs = (two_epochs(kind, dataset, **options) for kind in (DataLoader, data.DataLoader))
    assert ours[0]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"drop_last": True, "prefetch_factor": 1}])
def test_the_same_batches_as_torch_for_the_same_seed(options):
    def sample(index):
        return {"index": index, "large": torch.rand(200, 100), "random": (random.random(), numpy.random.rand())}

    assert_same_as_torch(dataset_of(sample, 11), batch_size=3, shuffle=True, **options)


def test_iterable_datasets_closures_and_worker_init():
    lengths = (7, 2)

    class Stream(data.IterableDataset):
        def __iter__(self):
            return (torch.full((20_000,), self.offset + item) for item in range(lengths[data.get_worker_info().id]))

    def start(worker_id):
        data.get_worker_info().dataset.offset = 100 * worker_id

    assert_same_as_torch(Stream(), batch_size=2, worker_init_fn=start, collate_fn=lambda rows: torch.stack(rows) + 1)


def test_any_batch_arrives_as_it_was_made():
    Pair = collections.namedtuple("Pair", "left right")

    def collate(indices):
        whole = torch.arange(300_000.0) + indices[0]
        return {
            "many": [torch.full((20_000 + size,), size) for size in range(40)],
            "strided": whole.view(10, 3, 100, 100).contiguous(memory_format=torch.channels_last),
            "views": [whole[5:9], whole[100_000:]],
            "odd": [torch.empty(0, 2), torch.ones(2, dtype=torch.bfloat16), torch.eye(2).to_sparse()],
            "arrays": [whole.numpy(), numpy.asfortranarray(whole.view(300, -1).numpy())],
            "shared": whole.clone().share_memory_(),
            "pair": Pair(1, whole),
        }

    for index, batch in enumerate(DataLoader(range(3), num_workers=1, collate_fn=collate)):
        assert type(batch["pair"]) is Pair
        torch.testing.assert_close(batch, collate([index]), rtol=0, atol=0)
        assert batch["strided"].is_contiguous(memory_format=torch.channels_last)
        batch["many"][0] += 1
        batch["arrays"][0] += 1


def test_workers_see_shared_counters_mapped_files_and_the_environment_of_the_moment(tmp_path, monkeypatch):
    tensor, value = torch.zeros(1).share_memory_(), multiprocessing.get_context("spawn").Value("i", 0)
    mapped = numpy.memmap(tmp_path / "tokens", numpy.int32, "w+", shape=(50, 2))
    view, private = mapped[10::2, 1], torch.arange(100_000)

    def sample(_):
        private[0] += 1
        return (
            tensor.item(),
            value.value,
            int(view[1]),
            os.environ["MARK"],
            os.environ["OMP_NUM_THREADS"],
            int(private[7]),
        )

    loader = DataLoader(dataset_of(sample, 1), batch_size=None, num_workers=1, persistent_workers=True)
    monkeypatch.setenv("MARK", "set late")
    assert list(loader) == [[0, 0, 0, "set late", "1", 7]]
    tensor[0], value.value, mapped[12, 1] = 1, 2, 3
    assert list(loader) == [[1, 2, 3, "set late", "1", 7]]
    assert private[0] == 0


def test_numpy_views_of_shared_memory_stay_linked_and_a_mapped_tensor_is_sent(tmp_path):
    views = [numpy.frombuffer(multiprocessing.RawArray("d", 4))[1:], torch.zeros(4).share_memory_()[1:].numpy()]
    (tmp_path / "bytes").write_bytes(b"abc")
    mapped = torch.from_file(str(tmp_path / "bytes"), shared=False, size=3, dtype=torch.uint8)
    dataset = dataset_of(lambda _: (float(views[0][1]), float(views[1][1]), int(mapped[0])), 1)
    loader = DataLoader(dataset, batch_size=None, num_workers=1, persistent_workers=True)
    assert list(loader) == [[0, 0, 97]]
    views[0][1] = views[1][1] = 7
    assert list(loader) == [[7, 7, 97]]


def test_a_stateful_loader_resumes():
    def build():
        return protect_loader(StatefulDataLoader(dataset_of(lambda index: index), batch_size=2, num_workers=2))

    first, second = build(), build()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [batch.tolist() for batch in second] == [[2, 3], [4, 5], [6, 7]]


def test_an_object_that_cannot_be_sent_is_named(logged):
    dataset = dataset_of(lambda index: index)
    dataset.readers = {"main": [1, threading.Lock()]}
    with pytest.raises(LoaderError, match=r"dataset\.readers\['main'\]\[1\], a lock, cannot be sent"):
        iter(DataLoader(dataset, num_workers=1))
    counter = multiprocessing.get_context("fork").Value("i")
    with pytest.raises(LoaderError, match=r'collate_fn -> counter, a Synchronized.*get_context\("spawn"\)'):
        iter(DataLoader([1], num_workers=1, collate_fn=lambda _: counter.value))
    assert len(list(DataLoader(dataset, num_workers=1, multiprocessing_context="fork"))) == 8
    readers, dataset.readers = dataset.readers, None
    automatic = protect_if_possible(data.DataLoader(dataset, num_workers=1))
    dataset.readers = readers  # As when a collator's model is prepared after the loader was built.
    assert len(list(automatic)) == 8
    assert any("stays unprotected" in message for message in logged)


def test_an_ordinary_error_arrives_as_with_torch_and_an_unsendable_batch_does_not_hang():
    class Corrupt(Exception):
        pass

    def sample(_):
        raise Corrupt("sample 0")

    with pytest.raises(Corrupt, match="sample 0"):
        list(DataLoader(dataset_of(sample), num_workers=1))
    with pytest.raises(LoaderError, match=r"(?s)samples \[0\].*cannot pickle"):
        list(DataLoader([0], num_workers=1, collate_fn=lambda _: threading.Lock()))


def test_batches_arrive_when_descriptors_run_out_in_mid_epoch(logged, monkeypatch):
    monkeypatch.setattr(checks, "_shortages_told", set())
    gc.collect()  # Or earlier tests' descriptors could come free in the middle.
    batches = iter(DataLoader(dataset_of(lambda index: torch.full((100_000,), index), 12), num_workers=2))
    held, limits, hoard = [next(batches)], resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                hoard.append(os.dup(0))
        held += [next(batches) for _ in range(8)]
        with pytest.raises(LoaderError, match="ulimit -n"):
            iter(DataLoader([1], num_workers=1))
    finally:
        for descriptor in hoard:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [batch.unique().item() for batch in [*held, *batches]] == list(range(12))
    assert sum("open files is used up" in message for message in logged) == 1


def test_a_worker_without_descriptors_still_delivers():
    def exhaust(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))

    loader = DataLoader(dataset_of(lambda index: torch.full((100_000,), index)), num_workers=1, worker_init_fn=exhaust)
    assert [batch.unique().item() for batch in loader] == list(range(8))


def test_neither_held_batches_nor_epochs_use_up_descriptors():
    loader = DataLoader(dataset_of(lambda _: torch.ones(20_000), 40), num_workers=2)
    held, before = list(loader), psutil.Process().num_fds()
    for _ in range(3):
        held += list(loader)
        next(iter(loader))
    assert psutil.Process().num_fds() <= before and len(held) == 160


def test_a_fatal_preload_spares_the_workers_that_are_running(tmp_path, monkeypatch, logged):
    (tmp_path / "fatal_later.py").write_text("import os; os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    running = iter(DataLoader(range(30), num_workers=1))
    assert len(list(DataLoader(range(3), num_workers=1, preload=["fatal_later", "not_installed"]))) == 3
    assert len(list(running)) == 30
    assert any("fatal_later: it would kill" in message for message in logged)
    assert any("not_installed: ModuleNotFoundError" in message for message in logged)


# torch's own behaviour with a GPU: counting devices marks every later fork, and leaves is_initialized() false.
ASKS_FOR_A_GPU = """
import os, torch
if {condition}:
    torch._C._cuda_getDeviceCount = lambda: {gpus}
    os.register_at_fork(after_in_child=lambda: setattr(torch.cuda, "_is_in_bad_fork", lambda: True))
"""


def test_a_preload_that_would_poison_the_workers_cuda_is_left_out(tmp_path, monkeypatch, logged):
    modules = {
        "asks_nvml": ("os.environ.get('PYTORCH_NVML_BASED_CUDA_CHECK') != '1'", 1),
        "finds_no_gpu": (True, 0),
        "poisons": (True, 1),
        "poisons_later": (True, 1),
    }
    for name, (condition, gpus) in modules.items():
        (tmp_path / f"{name}.py").write_text(ASKS_FOR_A_GPU.format(condition=condition, gpus=gpus))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)  # Importing DeepSpeed sets it.
    monkeypatch.setattr(context, "launcher", own := launcher._Launcher())
    dataset = dataset_of(lambda _: (torch.cuda._is_in_bad_fork(), "PYTORCH_NVML_BASED_CUDA_CHECK" in os.environ), 4)
    try:
        running = iter(DataLoader(dataset, None, num_workers=1, preload=["poisons"]))
        later = list(DataLoader(dataset, None, num_workers=1, preload=["asks_nvml", "poisons_later"]))
        assert [*running, *later] == [[False, False]] * 8
        list(DataLoader(dataset, None, num_workers=1, preload=["finds_no_gpu"]))
    finally:
        own._server.kill()
    refused = [message.split()[5] for message in logged if "without preloading" in message]
    assert refused == ["poisons:", "poisons_later:"] and any("it starts CUDA" in message for message in logged)


def test_a_script_without_ray_or_a_main_guard_and_nothing_outlives_its_kill(tmp_path):
    (tmp_path / "script.py").write_text("""
import ctypes, os, sys, time, psutil, torch, ray_resilience
list(ray_resilience.DataLoader(range(2)))
assert not psutil.Process().children()
class Stuck(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index):
        # Only in worker 1: holding the GIL would keep worker 0's queue thread from sending the first batch.
        if index == 1:
            os.mkdir(stuck)
            ctypes.PyDLL(None).sleep(600)
        return index
stuck = __file__ + ".stuck"
batches = iter(ray_resilience.DataLoader(Stuck(), num_workers=2))
next(batches)
while not os.path.exists(stuck): time.sleep(0.05)
assert "ray" not in sys.modules
print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
os.kill(os.getpid(), 9)
""")
    with (tmp_path / "out").open("w") as output:
        assert subprocess.run([sys.executable, tmp_path / "script.py"], stdout=output, timeout=100).returncode == -9
    pids = [int(word) for word in (tmp_path / "out").read_text().split()]
    assert len(pids) == 3
    wait_until(lambda: all(map(has_ended, pids)), 20)


def test_a_kill_for_memory_is_told_from_another(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/pod\n")
    (tmp_path / "proc/vmstat").write_text("pgfault 1\noom_kill 9\n")
    assert exit_report.kills_for_memory(tmp_path) == 9
    (tmp_path / "sys/fs/cgroup/pod").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/pod/memory.events").write_text("oom 5\noom_kill 2\noom_group_kill 0\n")
    assert exit_report.kills_for_memory(tmp_path) == 2
    assert "kernel killed it for memory" in exit_report.ExitReport(-signal.SIGKILL, killed_for_memory=True).describe(
        "It"
    )
    assert "counts no kill for memory" in exit_report.ExitReport(-signal.SIGKILL).describe("It")


def test_a_loader_that_will_yield_nothing_says_why(logged):
    shard = data.DistributedSampler(range(12), num_replicas=4, rank=0)
    assert list(DataLoader(range(12), batch_size=4, sampler=shard, drop_last=True)) == []
    DataLoader([])
    assert len(list(DataLoader(range(12), batch_size=4, sampler=shard))) == 1
    assert len(logged) == 2 and "dataset is empty" in logged[1]
    assert "shard has 3 of the dataset's 12 samples, batch_size is 4, and drop_last=True" in logged[0]


def test_too_many_workers_for_the_node(logged, monkeypatch, tmp_path):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "512")
    DataLoader(range(4), num_workers=2)
    assert "make 1024 loader workers" in logged[0]
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert checks.usable_cores(tmp_path) == 1


def test_bad_arguments():
    with pytest.raises(ConfigError, match="names of modules"):
        DataLoader([1], preload=[numpy])
    with pytest.raises(ConfigError, match="not a list"):
        protect_loader([1])
