"""The watchdog's verdict and message on simulated readings of many ranks."""

import time
from collections.abc import Iterator

from ray_resilience.errors import name_ranks
from ray_resilience.hangs.controller import message, verdict
from ray_resilience.hangs.reading import Frame, Reading, Wait
from release_tests.bench import Bench
from release_tests.results import Figure


def readings_of(ranks: int) -> list[Reading]:
    """Groups of eight. One rank waits in its own group, and all the others in the world's."""
    readings = []
    for rank in range(ranks):
        own, first = f"group {rank // 8}", rank // 8 * 8
        wait = (
            Wait(own, 3, range(first, first + 8), "all_gather")
            if rank == 5
            else Wait("world", 9, range(ranks), "all_reduce")
        )
        entered = {"world": 8 + (rank != 5), own: 2 + (rank == 5)}
        readings.append(
            Reading(entered=entered, waits=[wait], still_s=9, still_polls=9, place=Frame("train.py", rank % 3, "f"))
        )
    return readings


def seconds_for(ranks: int) -> float:
    readings, started = readings_of(ranks), time.perf_counter()
    found = verdict.judge(readings)
    assert found is not None and found.proved and found.culprits == (5,)
    message.describe(found, readings, name_ranks)
    return time.perf_counter() - started


def run(bench: Bench, ranks: int, repeats: int) -> Iterator[Figure]:
    large, small = ([seconds_for(count) for _ in range(repeats)] for count in (ranks, ranks // 10))
    yield Figure("seconds", f"Verdict and message, {ranks} ranks", "s", large)
    yield Figure(
        "growth",
        "The same, per rank",
        "us",
        [1e6 * s / ranks for s in large],
        [1e7 * s / ranks for s in small],
        f"{ranks // 10} ranks",
    )
