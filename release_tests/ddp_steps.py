"""A timed DDP loop. It does not import the plugin, so that stock does not pay for that."""

import statistics
import time

import ray.train.torch
import torch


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
