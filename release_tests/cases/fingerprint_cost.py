"""The time that the fingerprints of the steps take, beside the steps themselves."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import torch

from ray_resilience import Checkpointer, DataLoader, attempt
from release_tests.bench import Bench
from release_tests.results import Figure


def train(step_s: float, shape: tuple[int, ...], warm_up_s: float, seconds: float) -> tuple[float, float]:
    """Return both per step, in microseconds. Steps are matrix products, which leave the caches cold."""
    checkpointer, worker, spent = Checkpointer(), attempt.current(), list[float]()
    fingerprint = worker.on_batch
    assert fingerprint is not None

    def timed(*args: Any) -> None:
        started = time.perf_counter()
        fingerprint(*args)
        spent.append(time.perf_counter() - started)

    worker.on_batch = timed
    weight, row = torch.ones(256, 256, requires_grad=True), torch.rand(shape[1:])
    rows: Any = [row] * (1 << 20)
    batches, step = iter(DataLoader(rows, batch_size=shape[0])), 0
    for duration in (warm_up_s, seconds):
        spent.clear()
        started = time.perf_counter()
        while (now := time.perf_counter()) < started + duration:
            if step % 1000 == 0:
                checkpointer.save(step, {"step": step})
            next(batches)
            while time.perf_counter() < now + step_s:
                (weight @ weight).sum().backward()
            step += 1
    return 1e6 * sum(spent) / len(spent), 1e6 * (now - started) / len(spent)


def run(bench: Bench, warm_up_s: float, seconds: float) -> Iterator[Figure]:
    for step_s, name, shape in (
        (0.01, "tokens", (8, 2048)),
        (0.3, "tokens", (8, 2048)),
        (0.3, "images", (32, 3, 224, 224)),
    ):
        function = functools.partial(train, step_s, shape, warm_up_s, seconds)
        own, whole = bench.job().fit(function, workers=1).return_value
        yield Figure("share", f"Per step of {step_s * 1000:.0f} ms, {name}", "us", [own], [whole], "the step")
