"""The failure table: rank 1 takes another path than rank 0. Each attempt of one run meets one such hang."""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist

from release_tests import stock
from release_tests.bench import Bench
from release_tests.observations import Seen, gist, side_by_side
from release_tests.results import Check
from testbed.journal import Journal

TIMEOUT_S, WATCHED_S = 20, 30


def all_reduce() -> None:
    value = torch.ones(1, device=ray.train.torch.get_device())
    dist.all_reduce(value)
    value.item()


def fewer_batches() -> None:
    if dist.get_rank() == 0:
        all_reduce()


def skipped_report() -> None:
    if dist.get_rank() == 0:
        ray.train.report({})


def too_slow() -> None:
    if dist.get_rank() == 1:
        time.sleep(600)
    all_reduce()


HANGS: dict[str, Callable[[], None]] = {
    "Rank 1 has fewer batches, and returns": fewer_batches,
    "Rank 1 skips a ray.train.report, and returns": skipped_report,
    f"Rank 1 is stuck in its own code (timeout_s={TIMEOUT_S})": too_slow,
}


class Listener(ray.train.UserCallback):
    def __init__(self, journal: Journal) -> None:
        self.journal = journal

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        rank = max(worker_exceptions)
        self.journal.write("errors", rank=rank, text=str(worker_exceptions[rank]))


def train(journal: Journal) -> None:
    attempt = len(journal.entries("hangs"))
    all_reduce()
    if attempt == len(HANGS):
        return

    def give_up() -> None:
        journal.first_time(f"gave up {attempt}")
        os._exit(1)

    if dist.get_rank() == 0:
        journal.add("hangs")
        threading.Timer(WATCHED_S, give_up).start()
    list(HANGS.values())[attempt]()


def scenario(bench: Bench, plugin: bool) -> dict[str, Seen]:
    job = bench.job()
    journal, seen = job.journal, {}
    options: dict[str, Any] = {"max_failures": len(HANGS), "run": {"callbacks": [Listener(journal)]}}
    job.fit(functools.partial(train, journal), **options, **stock.config_for(plugin, TIMEOUT_S))
    for attempt, (title, hang) in enumerate(zip(HANGS, journal.entries("hangs"), strict=True)):
        error = next(error for error in journal.entries("errors") if error["time"] > hang["time"])
        seconds = error["time"] - hang["time"]
        if journal.fired(f"gave up {attempt}") and seconds >= WATCHED_S:
            seen[title] = Seen(False, f"Still waiting after {WATCHED_S} s, past timeout_s={TIMEOUT_S}")
        else:
            text = f"After {seconds:.0f} s, as an error of rank {error['rank']}: {gist(error['text'])}"
            seen[title] = Seen(error["rank"] == 1 and "rank 1" in error["text"], text)
    return seen


def run(bench: Bench) -> Iterator[Check]:
    return side_by_side(functools.partial(scenario, bench))
