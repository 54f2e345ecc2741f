"""The failure table: DataLoader workers inside a Ray task, on a node whose /dev/shm has 64 MB."""

import functools
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray
import torch

import ray_resilience
from ray_resilience.log import logger
from release_tests.bench import Bench
from release_tests.observations import Seen, gist, side_by_side
from release_tests.results import Check
from testbed.cluster import can_mount

WATCHED_S = 12


class Samples(torch.utils.data.Dataset[Any]):
    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make = make

    def __len__(self) -> int:
        return 4

    def __getitem__(self, index: int) -> Any:
        return self.make(index)


@ray.remote(num_cpus=0)
class Squares:
    def of(self, number: int) -> int:
        return number * number


def preloading(plugin: bool, module: str) -> dict[str, Any]:
    if plugin:
        return {"preload": [module]}
    multiprocessing.set_forkserver_preload([module])
    return {"multiprocessing_context": "forkserver"}


@ray.remote(max_calls=1)
def load(plugin: bool, arguments: Callable[[], dict[str, Any]], good: str) -> Seen:
    """Go through a loader once. It is good if the outcome holds those words."""
    warnings: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())  # type: ignore[method-assign]
    logger.addHandler(handler)
    build = ray_resilience.DataLoader if plugin else torch.utils.data.DataLoader
    try:
        count = sum(1 for _ in build(**{"batch_size": 2, "num_workers": 1, "timeout": WATCHED_S, **arguments()}))
        warned = [warning for warning in warnings if "cores" not in warning]
        text = f"Yields {count} batches" + (f", and warns: {gist(warned[0], 150)}" if warned else "")
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        cause = gist(lines[-1] if lines[0].startswith("Caught ") else f"{type(error).__name__}: {lines[0]}", 150)
        text = f"No batch within {WATCHED_S} s" if "timed out" in cause else f"Fails: {cause}"
    return Seen(good in text, text)


def scenario(folder: Path, plugin: bool) -> dict[str, Seen]:
    squares = Squares.remote()  # type: ignore[attr-defined]

    def with_a_fatal_module() -> dict[str, Any]:
        sys.path.append(str(folder))
        os.environ["PYTHONPATH"] += f"{os.pathsep}{folder}"
        return {"dataset": range(4), **preloading(plugin, "fatal_module")}

    failures: dict[str, tuple[Callable[[], dict[str, Any]], str]] = {
        "A loader worker exits at sample 3": (
            lambda: {"dataset": Samples(lambda index: os._exit(1) if index == 3 else index)},
            "samples [2, 3]",
        ),
        "96 MB batches, 64 MB of /dev/shm": (
            lambda: {"dataset": Samples(lambda _: torch.ones(12_000_000))},
            "Yields 2",
        ),
        "The dataset calls a Ray actor": (
            lambda: {"dataset": Samples(lambda index: ray.get(squares.of.remote(index)))},
            "Yields 2",
        ),
        "A preloaded module kills the fork server": (with_a_fatal_module, "fatal_module"),
        "drop_last empties a small shard": (lambda: {"dataset": range(1), "drop_last": True}, "warns"),
    }
    return {title: ray.get(load.remote(plugin, *failure), timeout=120) for title, failure in failures.items()}


def run(bench: Bench) -> Iterator[Check]:
    if not can_mount():
        raise RuntimeError("A 64 MB /dev/shm needs permission to mount.")
    bench.scratch.mkdir(parents=True)
    (bench.scratch / "fatal_module.py").write_text("import os; os._exit(1)")
    with bench.own_cluster.only({"cpus": 2, "shm_size": "64m"}):
        yield from side_by_side(functools.partial(scenario, bench.scratch))
