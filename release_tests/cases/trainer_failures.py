"""The failure table: the Hugging Face Trainer on nodes that share no disk."""

import functools
from collections.abc import Iterator
from typing import Any

import ray.train
import torch.distributed as dist

from ray_resilience._compat.torch.groups import timeout_of
from ray_resilience.huggingface import prepare_trainer
from release_tests import stock
from release_tests.bench import Bench
from release_tests.observations import Seen, gist, side_by_side
from release_tests.results import Check
from testbed import finetuning
from testbed.finetuning import BEST_STEP, Recipe
from testbed.journal import Journal


def finetune(journal: Journal, plugin: bool, recipe: Recipe, resume: bool = False) -> Any:
    trainer, error = finetuning.build(journal, recipe), None
    try:
        prepare_trainer(trainer).train() if plugin else stock.train(trainer, resume)
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    journal.add(f"ends{recipe.label}", digest=finetuning.digest(trainer.model), error=error)
    return trainer


def train(journal: Journal, plugin: bool) -> None:
    wait = None if plugin else ray.train.get_all_reported_checkpoints
    finetune(journal, plugin, Recipe("ddp", "lose", label="lost", wait_for_uploads=wait), resume=True)
    finetune(journal, plugin, Recipe("ddp", label="ddp"))
    engine = finetune(journal, plugin, Recipe("zero2", label="zero2")).model_wrapped
    journal.add("timeouts", seconds=timeout_of(engine.optimizer.dp_process_group).total_seconds())
    if not finetuning.on_a_gpu():
        arguments = {"use_cpu": False, "save_strategy": "no", "load_best_model_at_end": False}
        finetune_apart(journal, plugin, Recipe(label="apart", arguments=arguments))
    dist.barrier()


def finetune_apart(journal: Journal, plugin: bool, recipe: Recipe) -> None:
    trainer = finetuning.build(journal, recipe)
    try:
        (prepare_trainer(trainer) if plugin else trainer).train()
        journal.add("apart", error=None, wrapper=type(trainer.model_wrapped).__name__)
    except ValueError as error:
        journal.add("apart", error=str(error))


def final_weights(journal: Journal, label: str) -> Seen:
    step_of = {entry["digest"]: entry["step"] for entry in journal.entries(f"steps{label}")}
    ends = sorted(journal.entries(f"ends{label}")[-2:], key=lambda end: end["rank"])
    if failed := [end for end in ends if end["error"]]:
        return Seen(False, f"{len(failed)} of 2 ranks fail after the last step: {gist(failed[0]['error'])}")
    first, second = (step_of.get(end["digest"], "none") for end in ends)
    text = f"both ranks hold step {first}" if first == second else f"rank 0 holds step {first}, rank 1 step {second}"
    return Seen(first == second == BEST_STEP, f"Succeeds; {text}")


def scenario(bench: Bench, plugin: bool) -> dict[str, Seen]:
    job = bench.job()
    journal = job.journal
    job.fit(functools.partial(train, journal, plugin), max_failures=1, **stock.config_for(plugin))
    assert journal.fired("loselost")
    seconds = max(journal.values("timeouts", "seconds"))
    seen = {
        f"DDP loads the best model, of step {BEST_STEP}": final_weights(journal, "ddp"),
        "The same under ZeRO-2": final_weights(journal, "zero2"),
        "The same under DDP, after rank 0's node is lost": final_weights(journal, "lost"),
        f"timeout_s={stock.TIMEOUT_S} with DeepSpeed": Seen(seconds == stock.TIMEOUT_S, f"Its group has {seconds:g} s"),
    }
    for end in journal.entries("apart")[:1]:
        alone = (
            "Succeeds; each worker trains a model of its own" if end.get("wrapper") == "GPT2LMHeadModel" else "Succeeds"
        )
        seen["CPU workers without use_cpu=True"] = Seen(
            bool(end["error"]), gist(end["error"]) if end["error"] else alone
        )
    return seen


def run(bench: Bench) -> Iterator[Check]:
    return side_by_side(functools.partial(scenario, bench))
