"""What the plugin costs when nothing fails: step time with the watchdog running, and start-up."""

import functools
import time
from collections.abc import Iterator

from release_tests import ddp_steps, stock
from release_tests.bench import Bench
from release_tests.results import Figure


def run(bench: Bench, seconds: int, repeats: int) -> Iterator[Figure]:
    starts: dict[bool, list[float]] = {False: [], True: []}
    steps: dict[bool, list[float]] = {False: [], True: []}
    for plugin in (False, True) * repeats:
        started = time.time()
        entered, step_ms = (
            bench.job().fit(functools.partial(ddp_steps.train, seconds), **stock.config_for(plugin)).return_value
        )
        starts[plugin].append(entered - started)
        steps[plugin].append(step_ms)
    yield Figure("step", "DDP step", "ms", steps[True], steps[False], "stock")
    yield Figure("start", "From fit() to the training function", "s", starts[True], starts[False], "stock")
