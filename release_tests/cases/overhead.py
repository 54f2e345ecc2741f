"""What the plugin costs when nothing fails: step time with the watchdog running, and start-up."""

import statistics
import time
from collections.abc import Iterator

import ray.train.torch
import torch
from ray.train.torch import TorchConfig

from release_tests.bench import Bench
from release_tests.results import Figure


def train(seconds: int) -> tuple[float, float]:
    entered = time.time()
    model = ray.train.torch.prepare_model(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    inputs, means = torch.rand(256, 256, device=ray.train.torch.get_device()), []
    # Means over whole seconds, each of which holds one of the watchdog's readings. The first few are warm-up.
    for _ in range(seconds + 3):
        started = time.perf_counter()
        for _ in range(150):
            model(inputs).sum().backward()
            optimizer.step()
        float(next(model.parameters()).detach().sum())  # Waits for a GPU.
        means.append((time.perf_counter() - started) / 150)
    return entered, statistics.median(means[3:]) * 1000


def run(bench: Bench, seconds: int, repeats: int) -> Iterator[Figure]:
    starts: dict[bool, list[float]] = {False: [], True: []}
    steps: dict[bool, list[float]] = {False: [], True: []}
    for plugin in (False, True) * repeats:
        started = time.time()
        entered, step_ms = (
            bench.job().fit(lambda: train(seconds), torch_config=None if plugin else TorchConfig()).return_value
        )
        starts[plugin].append(entered - started)
        steps[plugin].append(step_ms)
    yield Figure("step", "DDP step", "ms", steps[True], steps[False], "stock")
    yield Figure("start", "From fit() to the training function", "s", starts[True], starts[False], "stock")
