"""Every way of training against every fault: all ranks must end on the best step, bit for bit."""

import contextlib
import functools
from collections.abc import Iterator

import ray.train

from release_tests.bench import Bench
from release_tests.results import Check
from testbed import finetuning
from testbed.finetuning import Recipe
from testbed.jobs import Job, Journal

MODES = ("ddp", "zero1", "zero2", "zero3", "lora")
KEEP_ONE = {"checkpoint_config": ray.train.CheckpointConfig(num_to_keep=1)}


def train(journal: Journal, recipe: Recipe) -> None:
    finetuning.finetune(journal, recipe)


def fit(job: Job, recipe: Recipe, max_failures: int = 0) -> None:
    job.fit(functools.partial(train, job.journal, recipe), max_failures=max_failures, run=KEEP_ONE)


def judged(title: str, job: Job, reference: dict[int, str], fault: str | None) -> Check:
    starts = job.journal.values("starts", "step")
    try:
        assert fault is None or (job.journal.fired(fault) and starts[-1] > 0), "the fault did not fire"
        finetuning.check_outcome(job.journal, reference)
    except AssertionError as error:
        return Check(title, False, str(error))
    return Check(title, True, f"last attempt began at step {starts[-1]}; every rank on step {finetuning.BEST_STEP}")


def run(bench: Bench) -> Iterator[Check]:
    for mode in MODES:
        job = bench.job()
        fit(job, Recipe(mode))
        reference = finetuning.weights_by_step(job.journal)
        yield judged(f"{mode}, no fault", job, reference, None)

        for victim in (0, 1):
            job = bench.job()
            fit(job, Recipe(mode, "lose", victim), max_failures=1)
            yield judged(f"{mode}, rank {victim}'s node lost", job, reference, "lose")

        job = bench.job()
        with contextlib.suppress(ray.train.WorkerGroupError):
            fit(job, Recipe(mode, "crash"))
        bench.cluster.reset(0)
        bench.cluster.reset(2)
        fit(job, Recipe(mode))
        yield judged(f"{mode}, run again on new nodes", job, reference, "crash")
