"""Training and validation loaders over JPEG files, inside Ray tasks, beside torch's own ways of starting workers."""

import time
from collections.abc import Iterator
from typing import Any

import ray

from release_tests.bench import Bench
from release_tests.results import Check, Figure
from testbed.cluster import can_mount

BATCH, VALIDATION = 32, 70


@ray.remote(max_calls=1)  # A fresh process each time, so that every first epoch is one.
def ingest(kind: str, paths: list[str], epochs: int) -> dict[str, Any]:
    import torch

    from ray_resilience import DataLoader
    from release_tests.images import Images

    torch.set_num_threads(1)
    options: dict[str, Any] = {"plugin": {"num_workers": 2}, "none": {}}.get(
        kind, {"num_workers": 2, "multiprocessing_context": kind}
    )
    build: Any = DataLoader if kind == "plugin" else torch.utils.data.DataLoader
    started = time.perf_counter()
    training = build(Images(paths), BATCH, shuffle=True, drop_last=True, **options)
    firsts, rates = [], []
    for _ in range(epochs):
        arrivals = [time.perf_counter() for _ in training]
        firsts.append(arrivals[0] - started)
        rates.append((len(arrivals) - 2) * BATCH / (arrivals[-1] - arrivals[1]))
        started = time.perf_counter()
    validated = [int(index) for _, indices in build(Images(paths[:VALIDATION]), BATCH, **options) for index in indices]
    return {
        "first": firsts[:1],
        "later": firsts[1:],
        "rate": rates,
        "validated": [validated == list(range(VALIDATION))],
    }


def measure(kinds: tuple[str, ...], paths: list[str], epochs: int, repeats: int) -> dict[str, dict[str, list[Any]]]:
    results: dict[str, dict[str, list[Any]]] = {kind: {} for kind in kinds}
    for kind in kinds * repeats:
        for name, values in ray.get(ingest.remote(kind, paths, epochs)).items():
            results[kind].setdefault(name, []).extend(values)
    return results


def run(bench: Bench, images: int, epochs: int, repeats: int) -> Iterator[Figure | Check]:
    from release_tests.images import write_images

    paths = write_images(bench.scratch / "images", images)
    results = measure(("plugin", "fork"), paths, epochs, repeats) | measure(("forkserver", "spawn"), paths, 2, 2)
    ours = results.pop("plugin")
    titles = {"rate": "Steady throughput", "later": "First batch of a later epoch", "first": "First batch of the first"}
    for name, title in titles.items():
        for kind, theirs in results.items():
            yield Figure(f"{name} {kind}", title, "images/s" if name == "rate" else "s", ours[name], theirs[name], kind)
    yield Check("The last, partial validation batch is kept", all(ours["validated"]), f"{VALIDATION} samples, in order")


def with_small_shm(bench: Bench, images: int, epochs: int) -> Iterator[Figure]:
    from release_tests.images import write_images

    if not can_mount():
        raise RuntimeError("A 64 MB /dev/shm needs permission to mount.")
    with bench.own_cluster.only({"shm_size": "64m"}):
        small = measure(("plugin", "none"), write_images(bench.scratch / "images", images), epochs, 1)
    yield Figure(
        "small",
        "Throughput with a 64 MB /dev/shm",
        "images/s",
        small["plugin"]["rate"],
        small["none"]["rate"],
        "num_workers=0",
    )
