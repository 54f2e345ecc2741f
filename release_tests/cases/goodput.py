"""One ZeRO-2 fine-tuning through a seeded schedule of faults, with stock Ray and with the plugin.

transformers is imported inside the training function, so that the time for imports can be told from process start.
"""

import functools
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import ray.train
import torch.distributed as dist

from release_tests import lost_time, stock
from release_tests.bench import Bench
from release_tests.results import Check, Figure
from testbed.jobs import Job
from testbed.journal import Journal
from testbed.stores import FaultyStore

_RERUNS = 30


@dataclass(frozen=True)
class Plan:
    """``faults`` gives a kind and a rank by step."""

    layers: int
    width: int
    steps: int
    save_every: int
    outage_s: float
    faults: dict[int, tuple[str, int]]


def schedule(seed: int, kinds: list[str], first: int, last: int) -> dict[int, tuple[str, int]]:
    """Put one fault into each equal stretch of the steps, in a random order and at a random step."""
    chance, stretch = random.Random(seed), (last - first) // len(kinds)
    return {
        first + index * stretch + chance.randrange(stretch): (kind, chance.randrange(2))
        for index, kind in enumerate(chance.sample(kinds, len(kinds)))
    }


def strike(journal: Journal, store: FaultyStore, plan: Plan, step: int) -> None:
    kind, victim = plan.faults.get(step, ("", -1))
    if dist.get_rank() != victim:
        return
    if kind == "kill":
        journal.crash_once(str(step))
    elif kind == "lost node":
        journal.lose_node_once(str(step))
    elif journal.first_time(str(step)):
        # The barrier is on the default group, which has timeout_s on both sides.
        {"outage": lambda: store.go_down(plan.outage_s), "deadlock": dist.barrier}[kind]()


def train(journal: Journal, store: FaultyStore, plan: Plan, side: str) -> None:
    def note(name: str, **details: Any) -> None:
        if dist.get_rank() == 0:
            journal.add("milestones", name=name, **details)

    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - (psutil.Process().create_time() - psutil.boot_time())
    note("process", time=time.time() - age_s)
    note("entered")
    import deepspeed  # noqa: F401
    from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainerCallback, set_seed

    from testbed import finetuning

    if side == "plugin":
        from ray_resilience.huggingface import prepare_trainer
    note("imported")

    class Steps(TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            note("step began")
            strike(journal, store, plan, state.global_step)

        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            note("step ended", step=state.global_step)

    changes = {"max_steps": plan.steps, "save_steps": plan.save_every, "learning_rate": 1e-4, "eval_strategy": "no"}
    changes |= {"load_best_model_at_end": False, "metric_for_best_model": None, "logging_strategy": "no"}
    changes |= {"save_strategy": "no" if side == "uninterrupted" else "steps"}
    changes |= {"deepspeed": finetuning.deepspeed_config("zero2", bucket=10_000_000)}
    args = finetuning.training_arguments(journal, finetuning.Recipe("zero2", arguments=changes))
    set_seed(0)
    shape = {"n_layer": plan.layers, "n_embd": plan.width, "n_head": 8, "vocab_size": 8192}
    model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
    trainer = Trainer(model, args, train_dataset=finetuning.samples(256), callbacks=[Steps()])
    trainer.remove_callback(PrinterCallback)
    note("built")
    prepare_trainer(trainer).train() if side == "plugin" else stock.train(trainer)
    journal.add("ends", digest=finetuning.digest(model))


class Listener(ray.train.UserCallback):
    def __init__(self, journal: Journal) -> None:
        self.journal = journal

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        self.journal.write("milestones", name="noticed")


def fit(job: Job, plan: Plan, side: str) -> Journal:
    journal = job.journal
    assert job.store is not None
    function = functools.partial(train, journal, job.store, plan, side)
    run = {"callbacks": [Listener(journal)], "checkpoint_config": ray.train.CheckpointConfig(num_to_keep=2)}
    for reruns_left in reversed(range(_RERUNS)):
        try:
            job.fit(function, max_failures=2 * len(plan.faults), run=run, **stock.config_for(side == "plugin"))
            break
        except (ray.train.ControllerError, ConnectionResetError):
            # An outage can end stock's whole run. A careful user's script then starts it again.
            if side != "stock" or not reruns_left:
                raise
            journal.write("milestones", name="noticed")
            time.sleep(2)
    journal.write("milestones", name="finished")
    assert all(journal.fired(str(step)) for step in plan.faults), "a fault did not fire"
    return journal


def run(bench: Bench, seeds: list[int], faults: list[str], megabytes_per_s: float, **job: Any) -> Iterator[Any]:
    (right,) = set(fit(bench.job(faulty=True), Plan(**job, faults={}), "uninterrupted").values("ends", "digest"))
    splits: dict[str, list[dict[str, float]]] = {"stock": [], "plugin": []}
    exact = dict.fromkeys(splits, 0)
    for seed in seeds:
        plan = Plan(**job, faults=schedule(seed, faults, job["save_every"], job["steps"]))
        print(f"Faults by step: {plan.faults}", flush=True)
        for side in splits:
            bench.cluster.reset(nodes=2)
            journal = fit(bench.job(megabytes_per_s), plan, side)
            splits[side].append(lost_time.split(journal.entries("milestones")))
            exact[side] += journal.values("ends", "digest")[-2:] == [right] * 2

    def figure(key: str, title: str, causes: tuple[str, ...]) -> Figure:
        theirs, ours = ([sum(split[cause] for cause in causes) for split in splits[side]] for side in splits)
        return Figure(key, title, "s", ours, theirs, "stock")

    yield figure("lost", "Lost time", lost_time.CAUSES)
    for cause in (*lost_time.CAUSES, lost_time.KEPT):
        yield figure(cause, cause if cause == lost_time.KEPT else f"Of that: {cause.lower()}", (cause,))
    theirs, ours = (f"in {count} of {len(seeds)} runs" for count in exact.values())
    yield Check("Both ranks end on an uninterrupted run's weights", exact["plugin"] == len(seeds), ours, theirs)
