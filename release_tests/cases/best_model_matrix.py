"""Every way of training against every fault: all ranks must end on the best step, bit for bit.

One training function runs the modes in turn, and the fault strikes each of them once. That saves starting processes,
and shows too that a training which has finished stays finished through the later restarts.
"""

import contextlib
import functools
from collections.abc import Iterator

import ray.train

from release_tests.bench import Bench
from release_tests.results import Check
from testbed import finetuning
from testbed.finetuning import Recipe
from testbed.jobs import Job
from testbed.journal import Journal

MODES = ("ddp", "zero1", "zero2", "zero3", "lora")
KEEP_ONE = {"checkpoint_config": ray.train.CheckpointConfig(num_to_keep=1)}


def train(journal: Journal, fault: str | None, victim: int) -> None:
    for mode in MODES:
        finetuning.finetune(journal, Recipe(mode, fault, victim, label=mode))


def fit(job: Job, fault: str | None = None, victim: int = 0, max_failures: int = 0) -> Job:
    job.fit(functools.partial(train, job.journal, fault, victim), max_failures=max_failures, run=KEEP_ONE)
    return job


def judged(title: str, job: Job, reference: Job, fault: str | None) -> Iterator[Check]:
    for mode in MODES:
        starts = job.journal.values(f"starts{mode}", "step")[::2]
        try:
            assert fault is None or (job.journal.fired(fault + mode) and 0 < starts[1] < finetuning.STEPS), "no resume"
            finetuning.check_outcome(job.journal, finetuning.weights_by_step(reference.journal, mode), mode)
        except AssertionError as error:
            yield Check(f"{mode}, {title}", False, str(error))
        else:
            resumed = f"resumed at step {starts[1]}; " if fault else ""
            yield Check(f"{mode}, {title}", True, f"{resumed}every rank ends on step {finetuning.BEST_STEP}")


def run(bench: Bench) -> Iterator[Check]:
    reference = fit(bench.job())
    yield from judged("no fault", reference, reference, None)
    for victim in (0, 1):
        job = fit(bench.job(), "lose", victim, max_failures=len(MODES))
        yield from judged(f"rank {victim}'s node lost", job, reference, "lose")
    job = bench.job()
    for _ in MODES:
        with contextlib.suppress(ray.train.WorkerGroupError):
            fit(job, "crash")
    yield from judged("run again by a new driver", fit(job), reference, "crash")
