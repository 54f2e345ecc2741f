"""The failure table: a classmate's GPU, and a node that is drained."""

import functools
import os
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray
import transformers
from ray.train.torch import TorchConfig

from ray_resilience.huggingface import prepare_trainer
from release_tests import stock
from release_tests.bench import Bench
from release_tests.observations import Seen, side_by_side
from release_tests.results import Check
from testbed import finetuning
from testbed.cluster import drain_this_node
from testbed.journal import Journal

WANTED = "2,3,4,5"
SAVE_EVERY, NOTICE_AT, NOTICE_S, STEP_S, STEPS = 50, 55, 15, 0.5, 95


def on_a_shared_machine(bench: Bench, plugin: bool) -> dict[str, Seen]:
    job = bench.job()
    journal = job.journal
    config = {"backend": "gloo", "allowed_gpus": WANTED} if plugin else {"torch_config": TorchConfig("gloo")}
    with bench.own_cluster.only({"cpus": 2, "gpus": 8}), mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=WANTED):
        job.fit(lambda: journal.add("gpus", gpu=str(ray.get_gpu_ids()[0])), scaling={"use_gpu": True}, **config)
    gpus = sorted(journal.values("gpus", "gpu"))
    seen = Seen(set(gpus) <= set(WANTED.split(",")), f"Takes GPUs {' and '.join(gpus)}")
    return {f"The job may use only GPUs {WANTED} of a running cluster": seen}


class Drain(transformers.TrainerCallback):
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.is_draining = False

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == NOTICE_AT and args.process_index == 0 and self.journal.first_time("drain"):
            drain_this_node(NOTICE_S)
            self.journal.add("drained")
            self.is_draining = True
        time.sleep(STEP_S * self.is_draining)


def train(journal: Journal, plugin: bool) -> None:
    changes = {"max_steps": STEPS, "save_steps": SAVE_EVERY, "eval_strategy": "no", "load_best_model_at_end": False}
    recipe = finetuning.Recipe(arguments={**changes, "metric_for_best_model": None})
    trainer = finetuning.build(journal, recipe, callbacks=(Drain(journal),))
    prepare_trainer(trainer).train() if plugin else stock.train(trainer)


def through_a_drain(bench: Bench, plugin: bool) -> dict[str, Seen]:
    bench.cluster.reset(nodes=2)
    job = bench.job()
    journal = job.journal

    def take_the_node_at_the_deadline() -> None:
        for notice in journal.entries("drained"):
            if time.time() > notice["time"] + NOTICE_S and journal.first_time("taken"):
                job.cluster.replace(notice)

    function = functools.partial(train, journal, plugin)
    job.fit(function, take_the_node_at_the_deadline, max_failures=1, **stock.config_for(plugin))
    assert journal.fired("taken") and len(set(journal.values("steps", "step"))) == STEPS
    repeated = journal.values("steps", "rank").count(0) - STEPS
    return {f"A node is drained with {NOTICE_S} s of notice": Seen(repeated == 0, f"Repeats {repeated} steps")}


def run(bench: Bench) -> Iterator[Check]:
    yield from side_by_side(functools.partial(on_a_shared_machine, bench))
    yield from side_by_side(functools.partial(through_a_drain, bench))
