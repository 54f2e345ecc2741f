import os
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import ray.train
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh

from ray_resilience import Checkpointer, attempt, threads
from ray_resilience._compat.torch.groups import all_groups, timeout_of
from ray_resilience.errors import ConfigError
from testbed.cluster import free_port, wait_until


def test_every_group_has_the_timeout_and_nccl_settings_arrive(bare_job, monkeypatch, run_log):
    journal = bare_job.journal

    def train():
        import deepspeed
        import transformers

        from testbed.finetuning import deepspeed_config

        def seconds(groups):
            return sorted({timeout_of(group).total_seconds() for group in groups})

        def initialize():
            config = {"train_batch_size": 2, "zero_optimization": deepspeed_config("zero2")["zero_optimization"]}
            model, before = torch.nn.Linear(2, 2), all_groups()
            engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[
                0
            ]
            return [engine.optimizer.dp_process_group, *(group for group in all_groups() if group not in before)]

        def recreate_world(create):
            # A fresh port each time: DeepSpeed's groups keep the old rendezvous and its keys alive.
            dist.broadcast_object_list(ports := [free_port()])
            os.environ["MASTER_PORT"] = str(ports[0])
            dist.barrier()
            dist.destroy_process_group()
            deepspeed.comm.comm.cdb = None
            create()
            return seconds([dist.group.WORLD, dist.new_group()])

        options = dist.ProcessGroupGloo._Options()
        seen = {
            "default": seconds([dist.group.WORLD]),
            "new_group": seconds([dist.new_group()]),
            "mesh": seconds(init_device_mesh("cpu", (2, 1)).get_all_groups()),
            "mesh with options": seconds(
                init_device_mesh("cpu", (2, 1), backend_override={0: ("gloo", options)}).get_all_groups()
            ),
            "first initialize": seconds(initialize()),
            "second initialize": seconds(initialize()),
            "world by torch": recreate_world(lambda: dist.init_process_group("gloo")),
            "world by DeepSpeed": recreate_world(lambda: deepspeed.init_distributed("gloo")),
        }
        own = {
            "new_group": seconds([dist.new_group(timeout=timedelta(minutes=30))]),
            "world": recreate_world(lambda: deepspeed.init_distributed("gloo", timeout=timedelta(minutes=10))),
        }
        seen["world by transformers"] = recreate_world(lambda: transformers.TrainingArguments(use_cpu=True).device)
        journal.add("seen", seen=seen, own=own, nccl={k: v for k, v in os.environ.items() if k.startswith("NCCL_")})

    own_values = {"NCCL_BUFFSIZE": "2", "NCCL_P2P_LEVEL": "PIX"}
    with bare_job.cluster.only({"environment": own_values}, {}) as (with_own, plain):
        on_driver = {"DEBUG": "WARN", "BUFFSIZE": "1", "P2P_LEVEL": "SYS", "SOCKET_IFNAME": "driver0", "TIMEOUT": "9"}
        for name, value in on_driver.items():
            monkeypatch.setenv(f"NCCL_{name}", value)
        bare_job.fit(train, timeout_s=77, nccl_env={"NCCL_P2P_LEVEL": "NVL"})

    by_ip = {entry["ip"]: entry for entry in journal.entries("seen")}
    for node, buffer_size in ((with_own, "2"), (plain, "1")):
        entry = by_ip[node.ip]
        assert list(entry["seen"].values()) == [[77]] * 9, entry["seen"]
        assert entry["own"] == {"new_group": [1800], "world": [77, 600]}
        expected = {"NCCL_DEBUG": "WARN", "NCCL_BUFFSIZE": buffer_size, "NCCL_P2P_LEVEL": "NVL"}
        assert entry["nccl"].items() >= expected.items()
        assert "NCCL_SOCKET_IFNAME" not in entry["nccl"]
    (settings,) = (line for line in run_log() if line.startswith("ray-resilience settings"))
    assert "timeout_s=77" in settings
    (warning,) = (line for line in run_log() if line.startswith("NCCL_TIMEOUT=9 does nothing"))
    assert "ResilientTorchConfig(timeout_s=" in warning


def test_a_stall_inside_a_zero_step_fails_at_the_timeout(job):
    journal = job.journal

    def train():
        import deepspeed

        from testbed.finetuning import deepspeed_config

        config = {"train_batch_size": 2, "zero_optimization": deepspeed_config("zero2")["zero_optimization"]}
        model = torch.nn.Linear(2, 2)
        journal.add("imported")
        wait_until(lambda: len(journal.entries("imported")) == 2)  # The timeout is too short to cover imports.
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
        engine.backward(engine(torch.ones(1, 2)).sum())
        if dist.get_rank() == 1:
            time.sleep(300)
        started = time.monotonic()
        try:
            engine.step()
        finally:
            journal.add("stall", seconds=time.monotonic() - started)

    with pytest.raises(ray.train.WorkerGroupError, match="Timed out waiting 7000ms"):
        job.fit(train, timeout_s=7)
    assert 7 <= journal.values("stall", "seconds")[0] < 14


def test_the_report_barrier_has_the_timeout_and_the_attempt_is_closed_afterwards(job):
    journal = job.journal

    def train():
        def look():
            wait_until(lambda: attempt.current_or_none() is None and not threads.running())
            journal.add("closed", timeout_s=c10d.default_pg_timeout.total_seconds())

        (actor,) = ray._private.worker.global_worker.actors.values()
        actor._callbacks.append(SimpleNamespace(before_worker_shutdown=look))  # Ray's last call, before the kill.
        Checkpointer()
        if dist.get_rank() == 1:
            time.sleep(300)
        ray.train.report({})

    with pytest.raises(ray.train.WorkerGroupError, match=r"timed out after 4\.\d\d seconds"):
        job.fit(train, timeout_s=4)
    assert journal.values("closed", "timeout_s") == [1800] * 2


def test_a_plain_config_in_the_same_process_behaves_as_stock(job):
    from ray_resilience import ResilientTorchConfig

    assert ResilientTorchConfig().train_func_context and "ray_resilience" in os.environ["RAY_TRAIN_CALLBACKS"]

    journal = job.journal

    def train():
        with pytest.raises(ConfigError, match="ResilientTorchConfig"):
            Checkpointer()
        journal.add("timeouts", seconds=timeout_of(dist.new_group()).total_seconds())

    job.fit(train, workers=1, torch_config=TorchConfig(timeout_s=77))
    assert journal.values("timeouts", "seconds") == [1800]
    assert not (job.run_folder / "resilience").exists()
