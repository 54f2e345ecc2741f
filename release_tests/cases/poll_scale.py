"""The watchdog's diagnosis and message on simulated statuses of many ranks."""

import time
from collections.abc import Iterator

from ray_resilience.errors import name_ranks
from ray_resilience.hangs.controller import diagnosis, message
from ray_resilience.hangs.status import Frame, RankStatus, Wait
from release_tests.bench import Bench
from release_tests.results import Figure


def statuses_of(ranks: int) -> list[RankStatus]:
    """Groups of eight. One rank waits in its own group, and all the others in the world's."""
    statuses = []
    for rank in range(ranks):
        own, first = f"group {rank // 8}", rank // 8 * 8
        wait = (
            Wait(own, 3, range(first, first + 8), "all_gather")
            if rank == 5
            else Wait("world", 9, range(ranks), "all_reduce")
        )
        entered = {"world": 8 + (rank != 5), own: 2 + (rank == 5)}
        statuses.append(
            RankStatus(
                entered=entered, waits=[wait], still_s=9, still_polls=9, user_frame=Frame("train.py", rank % 3, "f")
            )
        )
    return statuses


def seconds_for(ranks: int) -> float:
    statuses, started = statuses_of(ranks), time.perf_counter()
    found = diagnosis.diagnose(statuses)
    assert found is not None and found.proved and found.culprits == (5,)
    message.describe(found, statuses, name_ranks)
    return time.perf_counter() - started


def run(bench: Bench, ranks: int, repeats: int) -> Iterator[Figure]:
    large, small = ([seconds_for(count) for _ in range(repeats)] for count in (ranks, ranks // 10))
    yield Figure("seconds", f"Diagnosis and message, {ranks} ranks", "s", large)
    yield Figure(
        "growth",
        "The same, per rank",
        "us",
        [1e6 * s / ranks for s in large],
        [1e7 * s / ranks for s in small],
        f"{ranks // 10} ranks",
    )
